// The queue, the teams and the waste.

import { legend, tag, width } from "./cards.js";
import { changed, link, route } from "./route.js";
import { html, nothing } from "./vendor/lit-html.js";
import { counted, prose, since, size } from "./words.js";

const pathOf = ({ namespace, kind, name }) => `${namespace}/${kind}/${name}`;

// The one whose explanation is shown: the one in the link, or else the first.
export const explained = ({ items }) => route().query.why ?? (items.length ? pathOf(items[0].waiter) : undefined);

export function queue(data) {
  const open = explained(data);
  return html`<ol class="panel rows">
    ${data.items.map(({ place, waiter }) => {
      const isOpen = pathOf(waiter) === open;
      const target = changed({ why: isOpen ? "none" : pathOf(waiter), page: route().query.page });
      return html`<li data-key=${pathOf(waiter)}>
        <a class="waiter" href=${target} aria-expanded=${isOpen}>
          <span class="place">${place}</span>
          <span class="name"><span class="dim">${waiter.namespace}/</span><b>${waiter.name}</b></span>
          ${waiter.kind === "Pod" ? nothing : tag(waiter.gang ? "gang" : "reservation", "info")}
          ${waiter.waitsTo ? tag(`to ${waiter.waitsTo}`, "bad") : nothing} ${tag(waiter.reason, "warn")}
          <span class="amount dim">${waiter.request} · priority ${waiter.priority} · ${since(waiter.since)}</span>
        </a>
        ${isOpen ? explanation(data.why) : html`<p class="dim message">${prose(waiter.message)}</p>`}
      </li>`;
    })}
  </ol>`;
}

function explanation(why) {
  if (!why?.holder) return html`<p class="dim message">${prose(why?.message ?? "Working it out…")}</p>`;
  return html`<div class="why">
    <p>${why.noun} ${why.holder.namespace}/${why.holder.name} ${why.summary}: <b>${why.reason}</b></p>
    ${why.details.map((each) => html`<p class="detail">${prose(each)}</p>`)}
    ${why.fixes.length ? html`<h2>What would help</h2><ul>${why.fixes.map((each) => html`<li>${prose(each)}</li>`)}</ul>` : nothing}
  </div>`;
}

export function teams({ items, quotas }) {
  const key = legend(["used", "in use, guaranteed"], ["idle", "borrowed"], ["granted", "guaranteed, free to lend"]);
  return html`${items.length ? key : nothing}<div class="grid">${items.map(team)}${quotas.map(quota)}</div>`;
}

const team = ({ team, holders }) =>
  html`<section class="panel" aria-label=${team.name} data-key=${team.name}>
    <header>
      <h2>${team.name}</h2>
      <a href=${link("cards", { team: team.name })}>${counted(holders, "holder")}</a>
      <a href=${link("queue", { team: team.name })}>${team.waiting} waiting</a>
      <a href=${link("waste", { team: team.name })}>waste</a>
    </header>
    ${team.trouble ? html`<p>${tag(team.trouble, "warn")}</p>` : nothing} ${team.gpus.map(entry)}
  </section>`;

function entry({ models, guaranteed, used, borrowed, limit }) {
  const own = used - borrowed;
  const spare = Math.max(0, guaranteed - own);
  const whole = Math.max(Number(limit ?? 0), Number(used) + spare);
  if (!whole && limit === undefined) return nothing;
  const figures = `${guaranteed} guaranteed · ${used} in use · ${borrowed} borrowed${limit ? ` · limit ${limit}` : ""}`;
  return meter(models?.join("/") ?? "Other models", figures, whole, { used: own, granted: spare, idle: Number(borrowed) });
}

const quota = ({ namespace, name, usedMiB, limitMiB, usedLeases, limitLeases }) =>
  html`<section class="panel" aria-label="Quota ${namespace}/${name}">
    <header><h2><span class="dim">${namespace}/</span>${name}</h2>${tag("quota", "info")}</header>
    ${limitMiB === undefined ? nothing : meter("Memory", `${size(usedMiB)} of ${size(limitMiB)}`, limitMiB, { used: usedMiB })}
    ${limitLeases === undefined ? nothing : meter("Leases", `${usedLeases} of ${limitLeases}`, limitLeases, { used: usedLeases })}
  </section>`;

const meter = (title, figures, whole, parts) =>
  html`<div class="card">
    <div class="title"><h3>${title}</h3><span class="figures dim">${figures}</span></div>
    <div class="bar" role="img" aria-label=${figures}>
      ${Object.entries(parts).map(([kind, part]) => (part > 0 ? html`<span class="part ${kind}" .style=${width(part, whole)}></span>` : nothing))}
    </div>
  </div>`;

export const waste = ({ items }) =>
  html`<ol class="panel rows">
    ${items.map(
      (each) => html`<li>
        <div class="waiter">
          <b class="spare">${size(each.spareMiB)}</b>
          <span class="name"><span class="dim">${each.namespace}/</span><b>${each.workload}</b></span>
          ${each.idleSince ? tag(`${each.holders > 1 ? `${each.idleHolders} of ${each.holders} ` : ""}idle ${since(each.idleSince)}`, "warn") : nothing}
          <span class="amount dim">
            holds ${size(each.heldMiB)} · ${each.peakMiB ? `peak ${size(each.peakMiB)} of ${size(each.eachMiB)} on a card` : "never seen to use any"}
          </span>
        </div>
        ${each.advice.map((text) => html`<p class="message advice">${/^(kubectl|gpulease) /.test(text) ? html`<code>${text}</code>` : prose(text)}</p>`)}
      </li>`,
    )}
  </ol>`;
