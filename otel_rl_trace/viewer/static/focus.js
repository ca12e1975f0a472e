// The keyboard: a long list of links is one Tab stop, and Back returns to where the reader was.

const linksIn = (list) => [...list.querySelectorAll("a[href], summary")];

// After each render. The stop is the link that has the focus, or else the chosen one, or the first.
export function oneStopEach(root) {
  for (const list of root.querySelectorAll("[data-arrows]")) {
    const links = linksIn(list);
    const stop = links.find((link) => link === document.activeElement) ?? links.find((link) => link.closest(".chosen")) ?? links[0];
    for (const link of links) link.tabIndex = link === stop ? 0 : -1;
  }
}

addEventListener("keydown", (event) => {
  const list = event.target.closest?.("[data-arrows]");
  if (!list || event.ctrlKey || event.metaKey || event.altKey) return;
  const links = linksIn(list);
  const at = links.indexOf(event.target);
  const places = { ArrowLeft: at - 1, ArrowUp: at - 1, ArrowRight: at + 1, ArrowDown: at + 1, PageUp: at - 20, PageDown: at + 20, Home: 0, End: Infinity };
  if (at < 0 || !Object.hasOwn(places, event.key)) return;
  event.preventDefault();
  links[Math.min(Math.max(places[event.key], 0), links.length - 1)].focus();
  oneStopEach(list.parentNode);
});

const visited = new Map(); // by fragment
const within = (element) => element.closest("[data-key]")?.dataset.key;

export function remember(fragment, root) {
  const focused = root.contains(document.activeElement) ? document.activeElement : root;
  visited.set(fragment, { top: scrollY, tag: focused.tagName, key: within(focused), href: focused.getAttribute("href") });
}

// False if the reader has not been here before, or what had the focus has gone.
export function returnTo(fragment, root) {
  const place = visited.get(fragment);
  if (!place || place.tag === root.tagName) return false;
  const twin = [...root.querySelectorAll(place.tag)].find((each) => within(each) === place.key && each.getAttribute("href") === place.href);
  twin?.focus({ preventScroll: true });
  scrollTo(0, place.top);
  return twin != null;
}
