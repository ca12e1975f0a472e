// Builds elements. Strings only ever become text nodes, so markup in a trace stays text.

export function h(tag, properties, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  for (const [key, value] of Object.entries(properties ?? {})) {
    if (value == null || value === false) continue;
    if (key === "style") Object.assign(element.style, value);
    else if (key === "class") classes.push(...value.split(" "));
    else if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value);
  }
  element.classList.add(...classes.filter(Boolean));
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

// Replaces what `root` holds, and keeps focus, open details and scroll positions.
export function replace(root, build) {
  const keyed = () => [...root.querySelectorAll("[data-key]")];
  const before = new Map(keyed().map((e) => [e.dataset.key, [e.open, e.scrollLeft, e.scrollTop]]));
  const focused = root.contains(document.activeElement) ? document.activeElement : null;
  const identity = (e) => e.getAttribute("href") ?? e.closest("[data-key]")?.dataset.key + e.tagName + e.textContent;
  const wanted = focused && identity(focused);
  const { scrollX, scrollY } = window;
  // Built only now, since building may move a lasting element, which blurs it.
  root.replaceChildren(...[build()].flat(Infinity).filter(Boolean));
  for (const element of keyed()) {
    const state = before.get(element.dataset.key);
    if (state) [element.open, element.scrollLeft, element.scrollTop] = state;
  }
  if (focused) {
    const twin = () => [...root.querySelectorAll(focused.tagName)].find((e) => identity(e) === wanted);
    (focused.isConnected ? focused : twin())?.focus({ preventScroll: true });
  }
  window.scrollTo(scrollX, scrollY);
}
