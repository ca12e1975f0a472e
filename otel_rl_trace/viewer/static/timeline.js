// One step's rollouts on a shared time axis: what is in view, and how keys and the pointer move it.

import { ask, canShow } from "viewer/api.js";
import { h, update } from "viewer/dom.js";
import { draw, LAYOUT } from "viewer/drawing.js";
import { rolloutLink } from "viewer/parts.js";
import { config, href, route } from "viewer/route.js";
import { seconds, whole } from "viewer/format.js";

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// A window onto 0…total. With no `span` it shows all, also as the total grows.
class Window {
  from = 0;
  span = null;
  total = 1;

  get length() {
    return Math.min(this.span ?? this.total, this.total);
  }

  zoom(factor, about, least) {
    const pivot = this.from + about * this.length;
    const span = Math.max(this.length * factor, least);
    this.span = span >= this.total ? null : span;
    this.moveTo(pivot - about * this.length);
  }

  moveTo(from) {
    this.from = clamp(from, 0, this.total - this.length);
  }
}

export class Timeline {
  details = new Map(); // by place
  asked = new Set();

  constructor() {
    this.canvas = h("canvas", { tabindex: 0, role: "application", "aria-label": "Rollouts over time. Plus and minus zoom, the arrows pan and choose a rollout, End chooses the slowest, and Enter opens it." });
    this.readout = h("div.readout", { "aria-live": "polite" });
    const button = (label, action) => h("button", { type: "button", onclick: () => this.act(action) }, label);
    const tools = h("div.tools", null,
      button("Zoom in", "+"), button("Zoom out", "-"), button("Slowest rollouts", "End"), button("Reset", "0"),
      h("span", null, "Ctrl+wheel zooms time, Shift+wheel zooms rows, drag pans, a click opens a rollout."));
    this.element = h("div", { "data-key": "timeline" }, tools, this.canvas, this.readout);
    this.listen();
  }

  show(data, step) {
    const key = `${route().run} ${step.launch} ${step.step}`;
    if (key !== this.key) {
      [this.key, this.time, this.rows, this.chosen] = [key, new Window(), new Window(), null];
      this.details.clear();
    }
    if (data.rollouts !== this.data?.rollouts) this.details.clear(); // a late rollout moves the others' places
    [this.data, this.step] = [data, step];
    this.endings = new Map(Object.entries(data.endings).flatMap(([ending, rows]) => rows.map((row) => [row, ending])));
    this.canvas.style.height = `${LAYOUT.rows + LAYOUT.axis + clamp(data.rollouts * 20, 60, 300)}px`;
    [this.time.total, this.rows.total] = [data.length_s, Math.max(data.bars.length / 5, 1)];
    this.asked.clear();
    this.paint();
  }

  placeOf(row) {
    return this.data.rollouts - 1 - (this.rows.total - 1 - row) * this.data.stride;
  }

  paint() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      if (!this.data || !this.canvas.isConnected) return;
      const close = this.rows.length * this.data.stride <= config.bar_rows;
      if (close) [this.rows.from, this.rows.from + this.rows.length - 1].forEach((row) => this.load(Math.round(row)));
      draw(this, close);
      this.canvas.dataset.window = `${this.time.from.toFixed(4)} ${this.time.length.toFixed(4)}`;
      this.describe();
    });
  }

  async load(row) {
    const place = Math.max(this.placeOf(row), 0);
    const first = place - (place % config.bar_rows);
    if (this.asked.has(first)) return;
    this.asked.add(first);
    const key = this.key;
    const answer = await ask("bars", route().scope, `${first} ${route().argument}`.trim()).catch(() => null);
    if (key !== this.key) return;
    for (const bar of answer?.view?.bars ?? []) this.details.set(bar.place, bar);
    this.paint();
  }

  describe() {
    if (this.chosen == null) return update(this.readout, []);
    const known = this.details.get(this.placeOf(this.chosen));
    const took = seconds(this.data.bars[this.chosen * 5 + 2] * this.data.tick_s);
    const name = known ? rolloutLink(known.rollout) : `Rollout ${whole(this.placeOf(this.chosen) + 1)} of ${whole(this.data.rollouts)}`;
    const ending = this.data.bars[this.chosen * 5] < 0 ? "open" : this.endings.get(this.chosen);
    const isLacking = config.snapshot && !(known && canShow("rollout", "all", known.rollout));
    update(this.readout, [name, ` took ${took}`, ending && `, ${ending}`, isLacking && ". Its spans are not in the snapshot."]);
  }

  async open() {
    if (this.chosen == null) return;
    const place = this.placeOf(this.chosen);
    this.asked.clear();
    await this.load(this.chosen);
    const id = this.details.get(place)?.rollout;
    if (id != null && canShow("rollout", "all", id)) location.hash = href("rollout", id);
  }

  act(key) {
    const { time, rows } = this;
    const choose = (change) => {
      this.chosen = clamp((this.chosen ?? Math.ceil(rows.from + rows.length)) + change, 0, rows.total - 1);
      rows.moveTo(clamp(rows.from, this.chosen + 1 - rows.length, this.chosen));
    };
    const actions = {
      "+": () => time.zoom(0.6, 0.5, 1e-3),
      "=": () => actions["+"](),
      "-": () => time.zoom(1 / 0.6, 0.5, 1e-3),
      0: () => [time, rows].forEach((window) => window.zoom(1e18, 0, 0)),
      End: () => {
        rows.moveTo(Infinity);
        rows.zoom(24 / rows.length, 1, 1);
        this.chosen = this.data.rollouts ? rows.total - 1 : null;
      },
      ArrowLeft: () => time.moveTo(time.from - time.length / 8),
      ArrowRight: () => time.moveTo(time.from + time.length / 8),
      ArrowUp: () => choose(-1),
      ArrowDown: () => choose(1),
      Enter: () => this.open(),
    };
    actions[key]?.();
    this.paint();
    return Object.hasOwn(actions, key);
  }

  listen() {
    const { canvas } = this;
    const size = () => [canvas.clientWidth - LAYOUT.left, canvas.clientHeight - LAYOUT.rows - LAYOUT.axis];
    const shares = (event) => [(event.offsetX - LAYOUT.left) / size()[0], (event.offsetY - LAYOUT.rows) / size()[1]];
    let dragged = 0;
    addEventListener("resize", () => this.paint());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.paint());
    canvas.addEventListener("keydown", (event) => event.ctrlKey || event.metaKey || (this.act(event.key) && event.preventDefault()));
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey && !event.shiftKey) return; // the page scrolls
      event.preventDefault();
      const [x, y] = shares(event).map((share) => clamp(share, 0, 1));
      const factor = Math.exp(clamp(event.deltaY || event.deltaX, -100, 100) / 300);
      if (event.shiftKey) this.rows.zoom(factor, y, 8);
      else this.time.zoom(factor, x, 1e-3);
      this.paint();
    }, { passive: false });
    canvas.addEventListener("pointerdown", () => (dragged = 0));
    canvas.addEventListener("pointermove", (event) => {
      const y = shares(event)[1];
      if (event.buttons) {
        dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
        this.time.moveTo(this.time.from - (event.movementX / size()[0]) * this.time.length);
        this.rows.moveTo(this.rows.from - (event.movementY / size()[1]) * this.rows.length);
      } else if (y >= 0 && y < 1 && this.data.rollouts) {
        this.chosen = Math.floor(this.rows.from + y * this.rows.length);
      }
      this.paint();
    });
    canvas.addEventListener("click", (event) => dragged < 4 && shares(event)[1] >= 0 && this.open());
  }
}
