// Figures as words.py writes them.

import { html } from "./vendor/lit-html.js";

export function size(mib = 0) {
  if (mib < 1024) return mib > 0 ? `${Math.floor(mib)}Mi` : "0";
  const [unit, amount] = mib < 10 << 20 ? ["Gi", mib / 1024] : ["Ti", mib / (1 << 20)];
  return `${Math.floor(amount * 10) / 10}${unit}`;
}

export function span(seconds) {
  const left = Math.max(0, Math.round(seconds));
  for (const [large, small, length, step] of [["d", "h", 86400, 3600], ["h", "m", 3600, 60], ["m", "s", 60, 1]]) {
    if (left < length) continue;
    const whole = Math.floor(left / length);
    const rest = Math.floor((left % length) / step);
    return rest && (whole < 10 || large === "h") ? `${whole}${large}${rest}${small}` : `${whole}${large}`;
  }
  return `${left}s`;
}

export const since = (time) => span((Date.now() - Date.parse(time)) / 1000);
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Messages mark a command as Markdown does, which suits a terminal.
export const prose = (text) => text.split(/`([^`]*)`/).map((part, at) => (at % 2 ? html`<code>${part}</code>` : part));
