// All that chooses what is shown is in the address, as in #/queue?team=research, so any view is a link.

export const TABS = { cards: "Cards", queue: "Queue", teams: "Teams", waste: "Waste" };

export function route() {
  const [, tab, query] = location.hash.match(/^#\/(\w*)\??(.*)/) ?? [];
  return { tab: Object.hasOwn(TABS, tab) ? tab : "cards", query: Object.fromEntries(new URLSearchParams(query)) };
}

export function link(tab, query = {}) {
  const text = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  return `#/${tab}${text && "?"}${text}`;
}

export const changed = (changes) => link(route().tab, { ...route().query, page: "", ...changes });
