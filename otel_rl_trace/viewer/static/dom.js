// Builds elements and brings the page up to date with them. Strings only ever become text nodes.

const SVG = "http://www.w3.org/2000/svg";

export function h(tag, properties, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = name.startsWith("svg:") ? document.createElementNS(SVG, name.slice(4)) : document.createElement(name);
  for (const [key, value] of Object.entries(properties ?? {})) {
    if (value == null || value === false) continue;
    if (key === "style") Object.assign(element.style, value);
    else if (key === "class") classes.push(...value.split(" "));
    else if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value);
  }
  element.classList.add(...classes.filter(Boolean));
  for (const child of nodes(children)) element.append(child);
  return element;
}

const nodes = (children) =>
  [children].flat(Infinity).filter((child) => child != null && child !== false && child !== "")
    .map((child) => (child instanceof Node ? child : new Text(child)));

// Stands for an element that keeps its own state, and so must not be moved or rebuilt.
export const lasting = (element) => Object.assign(h("div", { "data-key": element.dataset.key }), { standsFor: element });

// Changes only what differs, so that a selection, the focus and scroll positions outlive a refresh.
export function update(parent, children) {
  const wanted = nodes(children);
  const unused = new Map();
  for (const node of parent.childNodes) {
    if (!unused.has(kindOf(node))) unused.set(kindOf(node), []);
    unused.get(kindOf(node)).push(node);
  }
  for (const alike of unused.values()) alike.reverse();
  const kept = wanted.map((node) => {
    const old = unused.get(kindOf(node))?.pop();
    return old ? patched(old, node) : settled(node);
  });
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of kept) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function settled(node) {
  for (const inner of node.querySelectorAll?.("[data-key]") ?? []) if (inner.standsFor) inner.replaceWith(inner.standsFor);
  return node.standsFor ?? node;
}

function patched(old, node) {
  if (node.standsFor) return old;
  if (node instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    const value = node.getAttribute(name);
    if (value === old.getAttribute(name) || name === "open") continue; // the reader opens and closes details
    if (name === "style") old.style.cssText = node.style.cssText; // the page's policy forbids the attribute
    else if (value == null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  update(old, [...node.childNodes]);
  return old;
}
