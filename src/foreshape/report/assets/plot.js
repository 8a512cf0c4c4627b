// Memory along the run, stacked by kind.

const KIND_COLORS = new Map([
  ["weights", "#8b97b3"], ["buffers", "#b3a98b"], ["optimiser state", "#b07fd8"], ["inputs", "#3fb8af"],
  ["gradients", "#f0883e"], ["saved activations", "#4dabf7"], ["activations", "#5c7cfa"],
]);
const MARGINS = { left: 62, right: 4, top: 8, bottom: 20 };

class MemoryPlot {
  constructor() {
    this.canvas = byId("plot").firstElementChild;
    this.steps = Math.max(model.nodes.names.length, 1);
    this.hidden = new Set();
    this.canvas.onpointermove = (event) => this.draw(this.#stepAt(event.offsetX));
    this.canvas.onpointerleave = () => this.draw();
    this.canvas.onclick = (event) => selectTensor(model.tensors.makers.indexOf(this.#stepAt(event.offsetX)), true);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  update() {
    const { bytes, births, deaths, kinds, words } = model.storages;
    const changes = words.map(() => new Float64Array(this.steps + 2));
    const sizes = new Map();
    let isPartial = false;
    for (const formula of new Set(bytes)) {
      const value = page.sampled.value(formula);
      isPartial ||= value === null || page.sampled.isLowerBound(formula);
      sizes.set(formula, Math.max(Number(value), 0));
    }
    bytes.forEach((formula, i) => {
      changes[kinds[i]][births[i]] += sizes.get(formula);
      changes[kinds[i]][deaths[i]] -= sizes.get(formula);
    });
    // Each layer holds the top of its band.
    let below = new Float64Array(this.steps);
    this.layers = [...KIND_COLORS.keys()].filter((kind) => words.includes(kind)).map((kind) => {
      const own = changes[words.indexOf(kind)];
      let alive = 0;
      const heights = below.map((_, step) => (alive += own[step]));
      if (!this.hidden.has(kind)) below = below.map((under, step) => under + heights[step]);
      return { kind, heights, tops: below };
    });
    this.totals = below;
    this.peakStep = below.reduce((best, total, step) => (total > below[best] ? step : best), 0);
    const samples = model.sizes.filter(({ name }) => !page.given.sizes.has(name)).map(({ name, sample }) => `${name} = ${sample}`);
    const sampled = samples.length > 4 ? [...samples.slice(0, 4), "…"] : samples;
    byId("plot-note").textContent = [samples.length ? `drawn at ${sampled.join(", ")}` : "", isPartial ? "less what is unknown" : ""].filter(Boolean).join("; ");
    this.draw();
  }

  draw(step = this.peakStep) {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    Object.assign(this.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const room = Math.max(width - MARGINS.left - MARGINS.right, 1);
    const most = Math.max(this.totals[this.peakStep], 1);
    const x = (position) => MARGINS.left + (room * position) / this.steps;
    const y = (bytes) => height - MARGINS.bottom - ((height - MARGINS.top - MARGINS.bottom) * bytes) / most;
    const ink = getComputedStyle(byId("legend")).color;
    this.#drawAxes(pen, x, y, most, ink);
    const columns = this.#columns(Math.ceil(room));
    for (const { kind, tops } of this.layers.filter(({ kind }) => !this.hidden.has(kind)).reverse()) {
      pen.beginPath();
      pen.moveTo(x(0), y(0));
      for (const [start, end, highest] of columns) {
        pen.lineTo(x(start), y(tops[highest]));
        pen.lineTo(x(end), y(tops[highest]));
      }
      pen.lineTo(x(this.steps), y(0));
      pen.fillStyle = KIND_COLORS.get(kind);
      pen.fill();
    }
    pen.fillStyle = getComputedStyle(this.canvas).color;
    pen.fillRect(x(step + 0.5) - 0.5, y(this.totals[step]), 1, y(0) - y(this.totals[step]));
    pen.beginPath();
    pen.arc(x(step + 0.5), y(this.totals[step]), 3, 0, 2 * Math.PI);
    pen.fill();
    this.#showLegend(step);
  }

  /** Where several steps share a pixel, the highest stands for them, so that no peak is lost. */
  #columns(pixels) {
    const count = Math.min(pixels, this.steps);
    return Array.from({ length: count }, (_, column) => {
      const [start, end] = [column, column + 1].map((edge) => Math.floor((edge * this.steps) / count));
      let highest = start;
      for (let step = start; step < end; step++) if (this.totals[step] > this.totals[highest]) highest = step;
      return [start, end, highest];
    });
  }

  #drawAxes(pen, x, y, most, ink) {
    Object.assign(pen, { font: "11px system-ui, sans-serif", fillStyle: ink, textAlign: "right", textBaseline: "middle" });
    const gap = 2 ** Math.max(Math.ceil(Math.log2(most / 5)), 0);
    for (let bytes = 0; bytes <= most; bytes += gap) {
      pen.fillText(inBytes(bytes), x(0) - 7, y(bytes));
      pen.globalAlpha = 0.2;
      pen.fillRect(x(0), Math.round(y(bytes)), x(this.steps) - x(0), 1);
      pen.globalAlpha = 1;
    }
    pen.fillText(`node ${this.steps.toLocaleString("en")}`, x(this.steps), y(0) + 12);
    pen.textAlign = "left";
    pen.fillText("node 1", x(0), y(0) + 12);
  }

  #showLegend(step) {
    const where = step < model.nodes.names.length ? ` at ${nodeTitle(step)}` : "";
    const keys = this.layers.map(({ kind, heights }) => {
      const swatch = element("i");
      swatch.style.background = KIND_COLORS.get(kind);
      const key = titled(element("button", swatch, `${kind} ${inBytes(heights[step])}`), "Show or hide");
      key.ariaPressed = !this.hidden.has(kind);
      key.onclick = () => {
        if (!this.hidden.delete(kind)) this.hidden.add(kind);
        this.update();
      };
      return key;
    });
    const total = element("b", (step !== this.peakStep ? "" : this.hidden.size ? "Peak of what is shown: " : "Peak: ") + inBytes(this.totals[step]));
    byId("legend").replaceChildren(element("span", total, where), ...keys);
  }

  #stepAt(offset) {
    const share = (offset - MARGINS.left) / (this.canvas.clientWidth - MARGINS.left - MARGINS.right);
    return Math.min(Math.max(Math.floor(share * this.steps), 0), this.steps - 1);
  }
}
