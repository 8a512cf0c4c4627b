// One tensor explained: what makes and reads it, and where each of its sizes came from.

const MAX_STEPS = 12;
const MAX_LINKS = 12;

function showDetails() {
  const tensor = page.selected;
  if (tensor < 0) return byId("details").replaceChildren(element("p.faint", "Click a tensor to see where its sizes came from."));
  const { names, types, storages } = model.tensors;
  const [text, bytes] = model.types[types[tensor]];
  const shape = shapeText(types[tensor]);
  const losses = model.losses.filter(([, tensors]) => tensors.includes(tensor));
  const parts = [
    element("h2", code(names[tensor])),
    element("p", code(text)),
    element("p.faint", shape ? code(`${shape}, `) : null, amount(bytes, inBytes), amountText(bytes, inBytes) === null ? " bytes" : "", ...(storages[tensor] < 0 ? [] : [", in the memory of ", tensorLink(storages[tensor])])),
    ...shardingDetails(tensor),
    ...axisDetails(tensor),
    ...(losses.length ? [element("h3", "Why it is not exact"), ...losses.map(([cause]) => element("p", cause))] : []),
    ...neighbourDetails(tensor),
  ];
  byId("details").replaceChildren(...parts);
}

function axisDetails(tensor) {
  const { chains, origins, types } = model.tensors;
  const sizes = model.types[types[tensor]][3];
  const axes = chains[origins[tensor]].map((step, axis) =>
    element("div", element("span.faint", `axis ${axis}: `), element("b", code(sizeText(sizes[axis]))), element("ol", ...stepsFrom(step).map(stepItem))),
  );
  return axes.length ? [element("h3", "Where its sizes came from"), ...axes] : [];
}

function sizeText(formula) {
  const value = page.given.value(formula);
  return formulaText(formula) + (value !== null && formula in model.texts ? ` = ${value}` : "");
}

/** The nearest steps, latest first. */
function stepsFrom(start) {
  const reached = new Set([start]);
  for (const step of reached) {
    for (const source of model.tensors.steps[step][4]) if (reached.size < MAX_STEPS) reached.add(source);
  }
  return [...reached].sort((a, b) => b - a);
}

function stepItem(step) {
  const [size, tensor, position, isElement] = model.tensors.steps[step];
  const place = ` is ${isElement ? "element" : "axis"} ${position} of `;
  return element("li", code(formulaText(size)), element("span.faint", place), tensorLink(tensor), element("span.faint", ` (${operatorOf(tensor)})`));
}

function neighbourDetails(tensor) {
  const { makers } = model.tensors;
  const links = (tensors) => [
    ...tensors.slice(0, MAX_LINKS).map((each) => element("p", tensorLink(each), element("code.faint", ` ${model.types[model.tensors.types[each]][0]}`))),
    ...(tensors.length > MAX_LINKS ? [element("p.faint", `and ${tensors.length - MAX_LINKS} more`)] : []),
  ];
  const maker = makers[tensor];
  const fed = [...makers.keys()].filter((each) => model.nodes.inputs[makers[each]]?.includes(tensor));
  return [
    ...(maker < 0 ? [] : [element("h3", "Made by"), element("p", nodeTitle(maker), element("small", ` ${nodeWord("locations", maker)}`)), ...links(model.nodes.inputs[maker])]),
    ...(fed.length ? [element("h3", "Goes into"), ...links(fed)] : []),
  ];
}
