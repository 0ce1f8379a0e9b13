/**
 * Building and updating the page. Strings only ever become text nodes and attribute values, so
 * nothing that a user wrote can become markup.
 */

/** @typedef {Node | string | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[]} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: Event) => void)>} Attributes */

const HANDLERS = ["onclick", "oninput", "onsubmit"];
/** Characters that are invisible or reorder their neighbours, apart from tab and newline; and stray bytes. */
const UNPRINTABLE = /(?![\t\n])[\p{Cc}\p{Bidi_Control}\ufeff\udc80-\udcff]/gu;

/** An HTML element. @param {string} tag @param {Attributes} [attributes] @param {Child[]} children */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/** An SVG element. @param {string} tag @param {Attributes} [attributes] @param {Child[]} children */
export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @template {Element} E @param {E} element @param {Attributes} attributes @param {Child[]} children */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== undefined && value !== false) element.setAttribute(name, String(value));
  }
  for (const child of children.flat()) {
    if (child) element.append(typeof child === "string" ? printable(child) : child);
  }
  return element;
}

/** @param {string} text */
function printable(text) {
  return text.replace(UNPRINTABLE, (character) => {
    const code = character.charCodeAt(0);
    if (code >> 8 === 0xdc) return `\\x${(code & 0xff).toString(16)}`;
    return code < 0x20 ? String.fromCharCode(0x2400 + code) : `\\u{${code.toString(16)}}`;
  });
}

/**
 * Makes `shown` look like `wanted`, touching only what differs, so that a refresh keeps the focus,
 * the selection and the scroll. An element with a `data-key` is only matched with its namesake.
 * @param {Element} shown @param {Element} wanted
 */
export function patch(shown, wanted) {
  const hasNewValue = shown.getAttribute("value") !== wanted.getAttribute("value");
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  for (const name of HANDLERS) Reflect.set(shown, name, Reflect.get(wanted, name));
  if (hasNewValue && shown instanceof HTMLInputElement && shown !== document.activeElement) {
    shown.value = shown.defaultValue;
  }
  patchChildren(shown, [...wanted.childNodes]);
}

/** @param {Element} parent @param {Node[]} children */
export function patchChildren(parent, children) {
  const unused = new Set(parent.childNodes);
  const nodes = children.map((child) => {
    for (const old of unused) {
      if (old.nodeName !== child.nodeName || keyOf(old) !== keyOf(child)) continue;
      unused.delete(old);
      if (old instanceof Element && child instanceof Element) patch(old, child);
      else if (old.nodeValue !== child.nodeValue) old.nodeValue = child.nodeValue;
      return old;
    }
    return child;
  });
  for (const old of unused) old.remove();
  for (const [index, node] of nodes.entries()) {
    const there = parent.childNodes[index] ?? null;
    if (there !== node) parent.insertBefore(node, there);
  }
}

/** @param {Node} node */
function keyOf(node) {
  return node instanceof Element ? node.getAttribute("data-key") : null;
}

/** An element of index.html. @param {string} id */
export function byId(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`index.html has no #${id}`);
  return element;
}
