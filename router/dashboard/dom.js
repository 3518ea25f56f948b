// Building the page. All text goes in as text nodes, so no name, error or answer becomes markup.

export const byId = (id) => document.getElementById(id);

export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

// Leaves equal text alone, so that a selection survives and a screen reader stays quiet.
export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

// Sets the text of the element with each class, and hides those that get none.
export function fill(parent, texts) {
  for (const [name, text] of Object.entries(texts)) {
    const element = parent.querySelector(`.${name}`);
    setText(element, text ?? "");
    element.hidden = !element.textContent;
  }
}

const shown = new WeakMap();

// Makes `parent` hold an element for each item. Those that stay are not moved, and keep the focus.
export function showList(parent, items, keyOf, create, update = () => {}) {
  const before = shown.get(parent) ?? new Map();
  const after = new Map(items.map((item) => [keyOf(item), before.get(keyOf(item)) ?? create(item)]));
  for (const [key, element] of before) if (!after.has(key)) element.remove();
  [...after.values()].forEach((element, index) => {
    if (parent.children[index] !== element) parent.insertBefore(element, parent.children[index] ?? null);
  });
  for (const item of items) update(after.get(keyOf(item)), item);
  shown.set(parent, after);
}
