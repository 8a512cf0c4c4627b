// The sharding plan, if the report was given one.

function showSharding() {
  const { plan } = model;
  if (!plan) return;
  const [sent, weights, peak] = plan.figures;
  const chosenAt = Object.entries(plan.at).map(([name, size]) => `${name} = ${size}`).join(", ");
  const collectives = table(["Collective", "Tensor", "Mesh axis", "Layout", "Bytes sent>"], plan.collectives, ([kind, tensor, axis, before, after, bytes]) => [
    kind, tensorLink(tensor), code(axis), code(`${before} → ${after}`), element("td.number", amount(bytes, inBytes)),
  ]);
  byId("sharding").hidden = false;
  byId("sharding").replaceChildren(
    element("h2", "Sharding plan", element("small", `on ${plan.mesh}${chosenAt && `; chosen at ${chosenAt}`}`)),
    element("div.figures", figureCard("Sent by all ranks", sent, inBytes), figureCard("Weights on a rank", weights, inBytes), figureCard("Peak on a rank", peak, inBytes)),
    element("div.scroller", plan.collectives.length ? collectives : element("p.faint", "Nothing is sent.")),
    ...(plan.requirements.length ? [element("h3", "The plan requires"), conditionTable(plan.requirements)] : []),
  );
}

function shardingDetails(tensor) {
  const [layout, piece] = model.plan?.tensors[tensor] ?? [];
  if (!layout) return [];
  const shape = shapeText(piece);
  return [element("h3", "Sharding"), element("p", code(layout), element("span.faint", "; the first rank holds "), code(model.types[piece][0] + (shape && ` = ${shape}`)))];
}
