// The frame of the page, and the loop that keeps it current. lit-html writes every value as text.

import { get, Locked, redeemTicket } from "./api.js";
import { cards } from "./cards.js";
import { explained, queue, teams, waste } from "./lists.js";
import { changed, link, route, TABS } from "./route.js";
import { html, nothing, render } from "./vendor/lit-html.js";
import { counted, prose, size } from "./words.js";

const REFRESH_MS = 1500;
const TIMEOUT_MS = 30000;
const THEME = "gpulease.theme";
const DARK = matchMedia("(prefers-color-scheme: dark)");
const VIEWS = { cards, queue, teams, waste };
const NOUNS = { cards: "node", queue: "request", teams: "team", waste: "workload" };
const EMPTY = {
  cards: "No cards to show. `kubectl gpulease doctor` says why a node has published none.",
  queue: "Nobody waits for a GPU.",
  teams: "There is no GPUTeam.",
};
const STATES = { free: "With room", idle: "With idle holders", parked: "With parked pods", borrowed: "Borrowed", closed: "Closed" };
const ORDERS = { free: "Most free", booked: "Most granted", used: "Most used", idle: "Longest idle" };

let data; // the last answer, with the tab that it is for
let failure;
let pending = new AbortController();
let timer;

async function refresh() {
  clearTimeout(timer);
  pending.abort();
  const own = (pending = new AbortController());
  const signal = AbortSignal.any([own.signal, AbortSignal.timeout(TIMEOUT_MS)]);
  const { tab, query } = route();
  try {
    const fresh = await get(`${tab}?${new URLSearchParams({ ...query, page: parseInt(query.page) || 1 })}`, signal);
    const open = tab === "queue" ? explained(fresh) : undefined;
    data = { ...fresh, tab, open, why: open === data?.open ? data?.why : undefined };
    failure = undefined;
    draw();
    if (open?.split("/").length === 3) {
      const why = await get(`why/${open.split("/").map(encodeURIComponent).join("/")}`, signal).catch((error) => error);
      if (!own.signal.aborted) data.why = why;
    }
  } catch (error) {
    if (!own.signal.aborted) failure = error;
  }
  if (own.signal.aborted) return;
  draw();
  if (!document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function draw() {
  const { tab, query } = route();
  const { q, namespace, team } = query;
  const trouble = troubleText();
  document.title = `${TABS[tab]} · gpulease`;
  const restoreFocus = noteFocus();
  render(
    html`<header class="top">
        <h1><img src="icon.svg" alt="" width="24" height="24" />gpulease</h1>
        <nav aria-label="Views">
          ${Object.entries(TABS).map(
            ([key, title]) => html`<a href=${link(key, { q, namespace, team })} aria-current=${key === tab ? "page" : nothing}>${title}</a>`,
          )}
        </nav>
        <span class="state ${trouble ? "off" : ""}">${trouble ? "○ Out of date" : data ? "● Live" : "○ Loading"}</span>
        <button @click=${switchTheme}>${isDark() ? "Light" : "Dark"} theme</button>
      </header>
      <div role="alert">${trouble ? html`<p class="banner">${prose(trouble)}</p>` : nothing}</div>
      <main tabindex="-1" class=${trouble ? "stale" : ""}>
        ${data ? [totals(data.overview), filters(tab, query, data.overview), data.tab === tab ? content(tab, query) : nothing] : nothing}
      </main>`,
    document.body,
  );
  restoreFocus();
}

// lit-html reuses a row's elements for whatever comes to stand in its place, so the focus must follow the row's key.
function noteFocus() {
  const focused = document.activeElement;
  const row = focused?.closest("[data-key]");
  if (!row) return () => {};
  const [key, at] = [row.dataset.key, [...row.querySelectorAll("a")].indexOf(focused)];
  return () => {
    const same = [...document.querySelectorAll("[data-key]")].find((other) => other.dataset.key === key);
    (same?.querySelectorAll("a")[at] ?? document.querySelector("main")).focus({ preventScroll: true });
  };
}

function troubleText() {
  if (failure instanceof Locked) return "This browser has no key. Run `kubectl gpulease ui`, and open the last link that it printed.";
  if (failure) return "Lost `kubectl gpulease ui`. Is it still running? This page keeps trying.";
  return data?.outage ? `Out of date: ${data.outage}. This page keeps trying.` : "";
}

function totals(all) {
  const total = (target, figure, label) => html`<a class="panel total" href=${target}><b>${figure}</b><span class="dim">${label}</span></a>`;
  return html`<div class="totals">
      ${total(link("cards"), counted(all.cards, "card"), `${all.wholeCards ? "" : "in use here, "}on ${counted(all.nodes, "node")}${all.closed ? `, ${all.closed} closed` : ""}`)}
      ${total(link("cards", { sort: "booked" }), size(all.bookedMiB), all.wholeCards ? `granted of ${size(all.memoryMiB)}` : "granted")}
      ${total(link("cards", { sort: "used" }), size(all.usedMiB), "in use")}
      ${total(link("waste"), all.judged ? size(all.spareMiB) : "?", "to get back")}
      ${total(link("cards", { state: "parked" }), all.parked, "parked")} ${total(link("queue"), all.waiting, "waiting")}
    </div>
    ${all.scope ? html`<p class="dim note">${all.scope}</p>` : nothing}
    ${data.setAside ? html`<p class="note">${counted(data.setAside, "object")} left out: install the command that matches the cluster's gpulease.</p>` : nothing}`;
}

function filters(tab, query, all) {
  const choice = (key, label, any, options) => {
    const entries = Array.isArray(options) ? [...new Set([...options, query[key]])].filter(Boolean).map((each) => [each, each]) : Object.entries(options);
    if (!entries.length) return nothing;
    return html`<select aria-label=${label} @change=${(event) => (location.hash = changed({ [key]: event.target.value }))}>
      ${[["", any], ...entries].map(([value, text]) => html`<option value=${value} .selected=${value === (query[key] ?? "")}>${text}</option>`)}
    </select>`;
  };
  return html`<div class="filters" role="search">
    <input type="search" aria-label="Search" placeholder="Search (press /)" maxlength="200" .value=${query.q ?? ""} @input=${search} />
    ${choice("team", "Team", "All teams", all.teams)} ${choice("namespace", "Namespace", "All namespaces", all.namespaces)}
    ${tab === "cards" ? [choice("model", "Model", "All models", all.models), choice("state", "State", "Any state", STATES), choice("sort", "Order", "By name", ORDERS)] : nothing}
  </div>`;
}

function search(event) {
  history.replaceState(null, "", changed({ q: event.target.value }));
  refresh();
}

function content(tab, { q, namespace, team, model, state }) {
  const { page, pages, total, overview, quotas, elsewhere } = data;
  const hidden = tab === "teams" && !overview.readsTeams;
  const own = overview.teams.length ? ` Your namespace is in ${overview.teams.join(", ")}.` : "";
  const note = hidden ? html`<p class="dim note">You may not read GPUTeams.${own}</p>` : nothing;
  if (!total && !quotas.length) {
    const others = elsewhere.map((other) => html` <a href=${link(other, { q, namespace, team })}>See the matches in ${TABS[other]}</a>`);
    if (hidden) return html`${note}${others}`;
    const filtered = q || namespace || team || model || state;
    const empty = { waste: overview.verdict, cards: overview.wholeCards ? undefined : "No pod of this namespace holds a GPU." };
    return html`<p class="panel empty">
      ${filtered ? html`Nothing matches here. ${others} <a href=${link(tab)}>Clear the filters</a>` : prose(empty[tab] ?? EMPTY[tab])}
    </p>`;
  }
  const turn = (to, text) => (to >= 1 && to <= pages ? html`<a href=${changed({ page: to })} @click=${() => scrollTo(0, 0)}>${text}</a>` : nothing);
  const verdict = tab === "waste" ? `. ${overview.verdict}` : "";
  return html`${note}${VIEWS[tab](data)}
    <nav class="pages" aria-label="Pages">
      ${turn(page - 1, "Previous")}
      <span class="dim">${hidden ? "" : counted(total, NOUNS[tab])}${pages > 1 ? `, page ${page} of ${pages}` : ""}${verdict}</span>
      ${turn(page + 1, "Next")}
    </nav>`;
}

function isDark() {
  return (document.documentElement.dataset.theme || (DARK.matches ? "dark" : "")) === "dark";
}

function switchTheme() {
  localStorage.setItem(THEME, (document.documentElement.dataset.theme = isDark() ? "light" : "dark"));
  draw();
}

async function open() {
  await redeemTicket();
  draw();
  await refresh();
}

document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
addEventListener("hashchange", open);
DARK.addEventListener("change", draw);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  document.querySelector("input")?.focus();
});
open();
