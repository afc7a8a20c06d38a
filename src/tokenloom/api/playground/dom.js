// Making elements. Text only ever becomes a text node: nothing on this page is parsed as HTML.
const ICONS = {
  close: "M6 6l12 12M18 6L6 18",
  plus: "M12 5v14M5 12h14",
  menu: "M4 7h16M4 12h16M4 17h16",
  sliders: "M4 8h9M17 8h3M4 16h3M11 16h9M15 5.5v5M9 13.5v5",
  terminal: "M5 7l5 5-5 5M12 18h7",
  image: "M4 5h16v14H4zM4 16l5-5 4 4 3-3 4 4M15.5 8.5v.1",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  edit: "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3",
  retry: "M19 12a7 7 0 1 1-2.1-5M18 3v4.5h-4.5",
  trash: "M5 7h14M10 7V4h4v3M7 7l1 13h8l1-13",
  down: "M12 5v14M6 13l6 6 6-6",
  left: "M14 6l-6 6 6 6",
  right: "M10 6l6 6-6 6",
};
const TOAST_MILLISECONDS = 4000;
const UNDO_MILLISECONDS = 12000;

export const $ = (id) => document.getElementById(id);

// `tag` may have classes, as in "p.note". Children that are empty or false are left out.
export function element(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = Object.assign(document.createElement(name), properties);
  node.classList.add(...classes.filter(Boolean));
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  svg.classList.add("glyph");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

// The second click of a double click does nothing, since the first may have put another button under the pointer.
export function button(classes, label, action, properties = {}) {
  const onclick = (event) => event.detail < 2 && action();
  return element(`button.${classes}`, { type: "button", onclick, ...properties }, label);
}

export const iconButton = (name, label, action, properties = {}) =>
  button("icon", icon(name), action, { ariaLabel: label, title: label, ...properties });

// As replaceChildren, but a child that stays is not touched, and so keeps its focus and its part of a selection.
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

export function toast(text, undo = null) {
  for (const earlier of $("toasts").querySelectorAll(".toast:not(:has(button))")) earlier.remove();
  const node = element("div.toast", {}, text, undo && button("quiet", "Undo", () => (node.remove(), undo())));
  $("toasts").append(node);
  setTimeout(() => node.remove(), undo || text.length > 40 ? UNDO_MILLISECONDS : TOAST_MILLISECONDS);
}

// Browsers keep the clipboard from a page that is on plain HTTP and not on loopback.
export async function copy(text, note = "") {
  try {
    await navigator.clipboard.writeText(text);
    toast(`Copied. ${note}`.trim());
  } catch {
    const box = $("by-hand").querySelector("textarea");
    box.value = text;
    $("by-hand-note").textContent = note;
    $("by-hand").showModal();
    box.select();
  }
}
