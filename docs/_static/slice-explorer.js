// Turns each <div class="slice-explorer"> into a figure of strided_slice and its gradient.
"use strict";

const PARTS = ["start", "stop", "step"];
const SHAPE = [5, 8];
const FIRST_KEY = [[1, null, 2], [null, 1, -2]];

/** The indices that Python's `start:stop:step` picks from `size` items. null is a part left out. */
function sliceIndices(size, start, stop, step) {
  step ??= 1;
  const [lowest, highest] = step > 0 ? [0, size] : [-1, size - 1];
  const bound = (index) => Math.min(Math.max(index < 0 ? index + size : index, lowest), highest);
  const first = bound(start ?? -step * Infinity);
  const length = Math.max(Math.ceil((bound(stop ?? step * Infinity) - first) / step), 0);
  return Array.from({ length }, (_, n) => first + n * step);
}

/** The key, as source code: in NumPy's spelling and in TensorFlow's. */
function spellings(key) {
  const slices = key.map((parts) => parts.map((part) => part ?? "").join(":").replace(/:$/, ""));
  const list = (part, absent) => `[${key.map((parts) => parts[part] ?? absent).join(", ")}]`;
  const mask = (part) => "0b" + key.map((parts) => +(parts[part] === null)).reverse().join("");
  const masks = `begin_mask=${mask(0)}, end_mask=${mask(1)}`;
  return [
    `np.s_[${slices.join(", ")}]`,
    `nk.slice_key(${list(0, 0)}, ${list(1, 0)}, ${list(2, 1)}, ${masks})`,
  ];
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function matrix(title, rows, columns, cellAt) {
  const cells = rows.flatMap((row) => columns.map((column) => cellAt(row, column)));
  const grid = element("div", { className: "cells" }, ...cells);
  grid.style.setProperty("--columns", columns.length);
  const caption = element("figcaption", {}, `${title} (${rows.length}, ${columns.length})`);
  return element("figure", {}, caption, grid);
}

function picture(key) {
  const everything = SHAPE.map((size) => sliceIndices(size, null, null, 1));
  const [rows, columns] = key.map((parts, axis) => sliceIndices(SHAPE[axis], ...parts));
  const cellWith = (leftOut) => (row, column) => {
    const value = row * SHAPE[1] + column + 1;
    if (!rows.includes(row) || !columns.includes(column)) {
      return element("span", {}, leftOut ?? value);
    }
    const cell = element("span", { className: "chosen" }, value);
    cell.style.setProperty("--hue", (260 * value) / (SHAPE[0] * SHAPE[1]));
    return cell;
  };
  const matrices = [
    matrix("x", ...everything, cellWith(null)),
    matrix("strided_slice", rows, columns, cellWith(null)),
    matrix("strided_slice_grad", ...everything, cellWith(0)),
  ];
  const code = spellings(key).map((spelling) => `key = ${spelling}`).join("\n");
  return [element("div", { className: "matrices" }, ...matrices), element("pre", {}, code)];
}

function explore(container) {
  const form = element("form", {}, ...["", ...PARTS].map((part) => element("span", {}, part)));
  const inputs = ["rows", "columns"].map((axis, n) => {
    const boxes = PARTS.map((part, m) =>
      element("input", {
        type: "number",
        value: FIRST_KEY[n][m],
        placeholder: "None",
        ariaLabel: `${axis}: ${part}`,
      }),
    );
    form.append(element("span", {}, axis), ...boxes);
    return boxes;
  });
  const output = element("div", { ariaLive: "polite" });
  const redraw = () => {
    const key = inputs.map((boxes) => boxes.map((box) => (box.value ? box.valueAsNumber : null)));
    if (!form.checkValidity()) {
      output.replaceChildren("Each part is a whole number, or empty for None.");
    } else if (key.some(([, , step]) => step === 0)) {
      output.replaceChildren("A step of 0 is a ValueError.");
    } else {
      output.replaceChildren(...picture(key));
    }
  };
  form.addEventListener("input", redraw);
  container.replaceChildren(form, output);
  redraw();
}

document.querySelectorAll(".slice-explorer").forEach(explore);
