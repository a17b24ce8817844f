// Changing the page in place, so that the focus, a selection and what was typed outlive each refresh.

// Children are nodes or text. Text is never taken for markup.
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

// `html` comes from the server's templates, which have escaped the users' text in it.
export function show(parent, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  updateChildren(parent, template.content);
}

const keyOf = (node) => node.dataset?.key ?? node.dataset?.widget ?? (node.id || undefined);
const isBlank = (node) => node.nodeType === Node.TEXT_NODE && node.data.includes("\n") && !node.data.trim();

// An old node is used again for the new one with its key, or else for the next of its kind that has none.
function updateChildren(parent, model) {
  const unused = new Map();
  const kindOf = (node) => `${node.nodeName} ${isBlank(node)} ${keyOf(node)}`;
  for (const child of [...parent.childNodes].reverse()) {
    const kind = kindOf(child);
    unused.has(kind) ? unused.get(kind).push(child) : unused.set(kind, [child]);
  }
  const wanted = [...model.childNodes].map((child) => update(unused.get(kindOf(child))?.pop(), child));
  for (const left of unused.values()) left.forEach((child) => child.remove());
  let next = parent.firstChild;
  for (const child of wanted) {
    // Text makes way, since an element that is moved loses its focus.
    while (child.parentNode === parent && next !== child && next.nodeType === Node.TEXT_NODE) {
      next = next.nextSibling;
      next.previousSibling.remove();
    }
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
}

// What is inside an element with `data-keep` belongs to a script, or to the user.
function update(old, model) {
  if (!old) return model;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== model.data) old.data = model.data;
  } else if ("keep" in old.dataset) {
    Object.assign(old.dataset, model.dataset);
  } else if (!old.isEqualNode(model)) {
    for (const name of old.getAttributeNames()) {
      if (!model.hasAttribute(name) && name !== "aria-busy") old.removeAttribute(name);
    }
    for (const { name, value } of model.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    updateChildren(old, model);
  }
  return old;
}
