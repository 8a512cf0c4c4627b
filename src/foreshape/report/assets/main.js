// Start the parts, and keep them in step with the sizes.

const readSizes = addSizeFields(refresh);
const [plot, costs, tensors] = [new MemoryPlot(), new CostTable(), new TensorTable()];

function refresh() {
  const given = readSizes();
  const samples = model.sizes.map(({ name, sample }) => [name, BigInt(sample)]);
  page.given = new Valuation(model.formulas, given);
  page.sampled = new Valuation(model.formulas, new Map([...samples, ...given]));
  showSummary();
  showSharding();
  showDetails();
  for (const part of [plot, costs, tensors]) part.update();
}

function selectTensor(tensor, isFromAfar = false) {
  if (tensor < 0) return;
  page.selected = tensor;
  tensors.reveal(tensor);
  tensors.update();
  showDetails();
  if (isFromAfar) byId("details").scrollIntoView({ block: "nearest" });
}

const systemScheme = matchMedia("(prefers-color-scheme: dark)");
systemScheme.onchange = () => plot.draw();
byId("theme").onclick = () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : systemScheme.matches;
  style.colorScheme = isDark ? "light" : "dark";
  plot.draw();
};

page.selected = model.outputs[0] ?? -1;
showHeading();
refresh();
