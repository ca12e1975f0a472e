// A stage keeps the colour that it was first given, which is the furthest from those of the others. After 200, one is shared.

const FIRST = [[100, 116, 139], [13, 148, 136], [217, 119, 6], [139, 92, 246], [47, 111, 237], [219, 39, 119], [101, 163, 13]];
const LEVELS = [0, 32, 64, 96, 128, 160, 192, 224, 250];
// Those on which white text can be read, and which show on a dark page.
const CHOICES = LEVELS.flatMap((red) => LEVELS.flatMap((green) => LEVELS.map((blue) => [red, green, blue])))
  .filter(([red, green, blue]) => Math.abs(0.25 * red + 0.67 * green + 0.08 * blue - 100) < 50);

const taken = [];
const colours = new Map([["(untraced)", "#aab2bf"]]);

const apart = (one, other) => Math.hypot(...[1.6, 2, 1.3].map((weight, part) => weight * (one[part] - other[part])));
const clearance = (choice) => Math.min(...taken.map((each) => apart(choice, each)));

export function colour(name) {
  if (!colours.has(name)) {
    const chosen = FIRST[taken.length] ?? CHOICES.reduce((best, choice) => (clearance(choice) > clearance(best) ? choice : best));
    if (taken.length < 200) taken.push(chosen);
    colours.set(name, `rgb(${chosen.join(" ")})`);
  }
  return colours.get(name);
}
