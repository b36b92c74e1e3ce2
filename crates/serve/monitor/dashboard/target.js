// The choice of target in the box to try a prompt.

/** @import { Vm } from "./api.js" */
import { get } from "./api.js";
import { find, part } from "./dom.js";

/** The order in which targets are preselected. A remote is last, as its prompts leave the host. */
const PREFERENCE = ["running", "starting", "suspended", "stopped", "failed", "remote"];

export const target = find("target", HTMLSelectElement);

/** @type {{id: string, owned_by: string}[]} */
let models = [];
/** Once the user has turned to the box, the target changes only by their hand. */
let isInUse = false;

for (const event of ["focusin", "input"]) {
  part("try").addEventListener(event, () => {
    isInUse ||= target.value !== "";
  });
}

export async function listTargets() {
  /** @type {{data: typeof models}} */
  const { data } = await get("v1/models");
  models = data;
  const names = models.map(({ id }) => id);
  if (names.join("\n") === [...target.options].map(({ value }) => value).join("\n")) return;
  const chosen = target.value;
  isInUse &&= names.includes(chosen);
  target.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

/** Selects the target that is likeliest to answer at once. @param {Vm[]} vms */
export function preselectTarget(vms) {
  if (isInUse) return;
  const ranks = models.map(({ id, owned_by }) => {
    const state = vms.find((vm) => vm.name === id)?.state ?? "stopped";
    return PREFERENCE.indexOf(owned_by === "remote" ? "remote" : state);
  });
  target.selectedIndex = ranks.indexOf(Math.min(...ranks));
}
