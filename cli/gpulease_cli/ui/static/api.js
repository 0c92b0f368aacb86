// The calls to `gpulease ui`. access.py says why there are a ticket and a key.

const KEY = "gpulease.key";
const WANTED = "gpulease.wanted";
const bearing = (secret) => ({ Authorization: `Bearer ${secret}` });

export class Locked extends Error {}

export async function redeemTicket() {
  const ticket = location.hash.match(/^#ticket=([\w-]+)/)?.[1];
  if (!ticket) return;
  history.replaceState(null, "", localStorage.getItem(WANTED) || "#/cards");
  const response = await fetch("key", { method: "POST", headers: bearing(ticket) }).catch(() => null);
  if (response?.ok) localStorage.setItem(KEY, (await response.json()).key);
}

export async function get(path, signal) {
  const response = await fetch(`api/${path}`, { headers: bearing(localStorage.getItem(KEY)), signal });
  if (response.status === 401) {
    localStorage.setItem(WANTED, location.hash); // a shared link is shown once the ticket has come
    throw new Locked();
  }
  localStorage.removeItem(WANTED);
  const body = await response.json();
  if (!response.ok) throw new Error(String(body.detail));
  return body;
}
