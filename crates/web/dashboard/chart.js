// A chart over time, with a legend that shows the values under the pointer.

import { clock, largest, make, number, tinted } from "./elements.js";

// The plot's margins and height, in pixels.
const LEFT = 50;
const TOP = 8;
const BOTTOM = 20;
const HEIGHT = 168;

function shape(tag, attributes, text) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text ?? "";
  return element;
}

/** The least round step of which four reach `most`. */
function roundStep(most) {
  const power = 10 ** Math.floor(Math.log10(most / 4));
  return power * [1, 2, 5, 10].find((factor) => 4 * power * factor >= most);
}

export class Chart {
  constructor(label, { stacked = true, format = number, least = 4 } = {}) {
    Object.assign(this, { stacked, format, least, times: [], series: [], pointer: null });
    this.plot = shape("svg", { role: "img", "aria-label": label });
    this.legend = make("div.legend");
    this.element = make("div.chart", {}, this.plot, this.legend);
    this.plot.onpointermove = (event) => this.point(event.clientX - this.plot.getBoundingClientRect().left);
    this.plot.onpointerleave = () => this.point(null);
    new ResizeObserver(() => this.draw()).observe(this.plot);
  }

  /** Each of `series` has a `name`, a `tint`, and `values` with one for each time. */
  show(times, series) {
    Object.assign(this, { times, series });
    this.draw();
  }

  point(pointer) {
    this.pointer = pointer;
    this.draw();
  }

  draw() {
    const { times, series, format } = this;
    const width = this.plot.clientWidth;
    if (width === 0 || times.length === 0) return;
    const end = times.at(-1);
    const start = Math.min(times[0], end - 10);
    let floor = times.map(() => 0);
    const bands = series.map(({ values, tint }) => {
      const low = floor;
      const high = values.map((value, at) => value + low[at]);
      if (this.stacked) floor = high;
      return { low, high, tint };
    });
    const most = Math.max(this.least, largest(bands.map((band) => largest(band.high))));
    const step = roundStep(most);
    const lines = Math.ceil(most / step);
    const x = (time) => LEFT + (width - LEFT) * (time - start) / (end - start);
    const y = (value) => HEIGHT - BOTTOM - (HEIGHT - BOTTOM - TOP) * value / (lines * step);
    const points = (values) => values.map((value, at) => `${x(times[at]).toFixed(1)},${y(value).toFixed(1)}`);

    const parts = [];
    for (let line = 0; line <= lines; line++) {
      parts.push(shape("line", { x1: LEFT, x2: width, y1: y(line * step), y2: y(line * step) }));
      parts.push(shape("text", { x: LEFT - 7, y: y(line * step) + 4, "text-anchor": "end" }, format(line * step)));
    }
    for (const [share, anchor] of [[0, "start"], [0.5, "middle"], [1, "end"]]) {
      const time = start + share * (end - start);
      parts.push(shape("text", { x: x(time), y: HEIGHT - 4, "text-anchor": anchor }, clock(time)));
    }
    for (const { low, high, tint } of bands.toReversed()) {
      const outline = [...points(high), ...points(low).reverse()].join(" ");
      if (this.stacked) parts.push(tinted(shape("polygon", { class: "area", points: outline }), tint));
      parts.push(tinted(shape("polyline", { class: "edge", points: points(high).join(" ") }), tint));
    }
    const at = this.pointer === null ? times.length - 1 : Math.max(0, times.findLastIndex((time) => x(time) <= this.pointer));
    if (this.pointer !== null) {
      parts.push(shape("line", { class: "cursor", x1: x(times[at]), x2: x(times[at]), y1: TOP, y2: y(0) }));
    }
    this.plot.replaceChildren(...parts);
    const entry = ({ name, tint, values }) => make("span", {}, tinted(make("i"), tint), name, make("b", {}, format(values[at])));
    this.legend.replaceChildren(...series.map(entry));
  }
}
