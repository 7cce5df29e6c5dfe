// Builds elements. A string always becomes a text node, so nothing is ever parsed as markup.

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export function html(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...present(children));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...present(children));
  return element;
}

/** `columns` gives each heading a class, which its cells take too. */
export function table(columns, rows) {
  const classes = Object.values(columns);
  const headings = Object.keys(columns);
  // A narrow screen shows a row as a card, in which a cell needs its own heading.
  const cell = (tag, content, n) => {
    const element = html(tag, classes[n], content);
    element.dataset.heading = headings[n];
    return element;
  };
  const row = (tag, cells) => html("tr", "", cells.map((content, n) => cell(tag, content, n)));
  return html(
    "table",
    "",
    html("thead", "", row("th", headings)),
    html("tbody", "", rows.map((cells) => row("td", cells))),
  );
}

/** A bar of parts, each a class and its share of the whole. */
export function bar(...parts) {
  const fills = parts.map(([className, share]) => {
    const fill = html("i", className);
    fill.style.width = `${100 * share}%`;
    return share > 0 && fill;
  });
  return html("span", "bar", fills);
}

export const byId = (id) => document.getElementById(id);
export const note = (...children) => html("span", "note", children);
export const empty = (text) => html("p", "empty", text);
export const laneName = (lane) => html("span", `lane ${lane.color}`, lane.name);

/** Changes only the nodes that differ, so that a selection or the focus stays where it is. */
export const fill = (id, ...children) => patch(byId(id), html("div", "", children));

function patch(parent, wanted) {
  const [old, fresh] = [[...parent.childNodes], [...wanted.childNodes]];
  for (const extra of old.slice(fresh.length)) extra.remove();
  fresh.forEach((node, n) => {
    if (!old[n]) parent.append(node);
    else if (old[n].cloneNode().isEqualNode(node.cloneNode())) patch(old[n], node);
    else old[n].replaceWith(node);
  });
}
