// Each node's cards, as bars of their holders.

import { link } from "./route.js";
import { html, nothing } from "./vendor/lit-html.js";
import { since, size, span } from "./words.js";

export const width = (part, whole) => `width: ${whole > 0 ? Math.min(100, (100 * part) / whole) : 0}%`;
export const tag = (text, kind = "") => html`<span class="tag ${kind}">${text}</span>`;

export const legend = (...parts) =>
  html`<ul class="legend">${parts.map(([kind, text]) => html`<li><i class="swatch ${kind}"></i>${text}</li>`)}</ul>`;

export function cards({ items, overview }) {
  const own = [["used", "used"], ["granted", "granted"], ["idle", "idle"]];
  const rest = [["kept", "kept for a waiter"], ["stray", "used without a grant"], ["free", "free"]];
  return html`${legend(...own, ...(overview.wholeCards ? rest : []))}<div class="grid">${items.map(node)}</div>`;
}

function node({ node: { name, closed, gpus }, title }) {
  return html`<section class="panel node" aria-label=${name} data-key=${name}>
    <header>
      <h2><a href=${link("cards", { q: name })}>${name}</a></h2>
      <span class="dim">${title}</span>
      ${closed ? tag(`closed: ${closed}`, "bad") : nothing}
    </header>
    ${gpus.map((each) => card(each, !title.endsWith(each.model)))}
  </section>`;
}

function card(gpu, withModel) {
  const outer = gpu.holders.filter((each) => !each.reservation && each.memoryMiB);
  // Where the card's size is not known, the bar is all that the user's own holders have of it.
  const whole = gpu.memoryMiB ?? gpu.bookedMiB;
  const others = gpu.bookedMiB - outer.reduce((sum, each) => sum + each.memoryMiB, 0);
  const figures = [`${size(gpu.bookedMiB)} granted`];
  if (gpu.usedMiB !== undefined) figures.push(`${size(gpu.usedMiB)} used`);
  if (gpu.memoryMiB !== undefined) figures.push(`${size(gpu.freeMiB)} free of ${size(gpu.memoryMiB)}`);
  if (gpu.utilisation) figures.push(`${gpu.utilisation}% busy`);
  const part = (kind, mib, title) =>
    mib > 0 ? html`<span class="part ${kind}" .style=${width(mib, whole)} title="${size(mib)} ${title}"></span>` : nothing;
  return html`<div class="card">
    <div class="title">
      <h3 title=${gpu.uuid}>${gpu.index === undefined ? gpu.uuid.slice(0, 12) : `GPU ${gpu.index}`}</h3>
      ${withModel ? html`<span class="dim">${gpu.model}</span>` : nothing}
      ${gpu.closed ? tag(gpu.closed, gpu.closed.startsWith("failed") ? "bad" : "warn") : nothing}
      <span class="figures dim">${figures.join(" · ")}</span>
    </div>
    <div class="bar ${gpu.closed ? "closed" : ""}" role="img" aria-label=${figures.join(", ")}>
      ${outer.map((each) => segment(each, whole))} ${part("granted", others, "held by other namespaces")}
      ${part("stray", gpu.unaccountedMiB, "used without a grant")} ${part("kept", gpu.nominatedMiB, "kept for a waiter")}
    </div>
    <ul class="holders">
      ${gpu.holders.map(holder)}
      ${gpu.unaccountedMiB ? html`<li>${tag(`${size(gpu.unaccountedMiB)} used without a grant`, "bad")}</li>` : nothing}
      ${gpu.nominatedMiB ? html`<li>${tag(`${size(gpu.nominatedMiB)} kept for a waiter`, "warn")}</li>` : nothing}
    </ul>
  </div>`;
}

const segment = (each, whole) =>
  html`<span
    class="part ${each.idleSince ? "idle" : "granted"}"
    .style=${width(each.memoryMiB, whole)}
    title="${each.namespace}/${each.name}: ${size(each.usedMiB)} used of ${size(each.memoryMiB)}"
    ><i class="used" .style=${width(each.usedMiB ?? 0, each.memoryMiB)}></i><b>${each.name}</b></span
  >`;

function holder(each) {
  const copy = each.copiedMiB === undefined ? "" : `${size(each.copiedMiB)} in host RAM, `;
  const amount = each.parkedAt ? `${copy}wakes with ${size(each.parkedMiB)}` : `${size(each.usedMiB)} of ${size(each.memoryMiB)}`;
  return html`<li class="${each.reservation ? "inside" : ""} ${each.parkedAt ? "parked" : ""}">
    <span class="name"><span class="dim">${each.namespace}/</span>${each.name}</span>${notes(each)}
    <span class="amount">${each.usedMiB === undefined && !each.parkedAt ? size(each.memoryMiB) : amount}</span>
  </li>`;
}

function* notes(each) {
  if (each.kind !== "Pod") yield tag(each.gang ? `gang of ${each.gang}` : "reservation", "info");
  if (each.utilisation) yield tag(`${each.utilisation}% busy`);
  if (each.maxMiB) yield tag(`elastic from ${size(each.certainMiB)} to ${size(each.maxMiB)}`, "info");
  if (each.borrowed) yield tag("borrowed", "info");
  if (each.overBudget) yield tag("over its grant", "bad");
  if (each.ending) return yield tag(`stopping: ${each.ending}`, "warn");
  if (each.parkedAt) yield tag(`parked ${since(each.parkedAt)}`, "info");
  if (each.waitsFor) yield tag(`wants to wake: ${each.waitsFor}`, "warn");
  if (each.idleSince) yield tag(`idle ${since(each.idleSince)}${each.yielding ? ", will yield" : ""}`, "warn");
  if (each.expiresAt) yield tag(`expires in ${span((Date.parse(each.expiresAt) - Date.now()) / 1000)}`);
}
