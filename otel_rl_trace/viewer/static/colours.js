// One colour has one meaning on a screen. Each shows on a light and on a dark page, with a contrast of 3:1 or more.

export const PART_COLOURS = {
  generating: [59, 120, 240], queued: [168, 140, 20], tools: [13, 148, 136], reward: [147, 102, 248], tail: [226, 66, 148], training: [46, 150, 66],
  weight_sync: [226, 106, 22], checkpoint: [158, 104, 70], validation: [24, 156, 208], other_ranks: [186, 78, 98], other: [100, 116, 150], untraced: [140, 144, 152],
};
const PART_OF_ROLE = {
  generation: "generating", queue: "queued", tool: "tools", reward: "reward", training: "training", weight_sync: "weight_sync", checkpoint: "checkpoint", validation: "validation",
};
const MOST_COLOURS = 200; // after which one is shared

const linear = (level) => ((level / 255 + 0.055) / 1.055) ** 2.4;
const luminance = ([red, green, blue]) => 0.2126 * linear(red) + 0.7152 * linear(green) + 0.0722 * linear(blue);
const LEVELS = Array.from({ length: 14 }, (_, number) => 30 + 14 * number);
const CHOICES = LEVELS.flatMap((red) => LEVELS.flatMap((green) => LEVELS.map((blue) => [red, green, blue])))
  .filter((choice) => luminance(choice) > 0.145 && luminance(choice) < 0.29)
  .filter((choice) => Math.max(...choice) - Math.min(...choice) < 115); // the strong colours are the budget's and the alarms'
// Lightness, red against green, and blue against yellow, roughly as the eye weighs them.
const opponents = ([red, green, blue]) => [0.6 * red + 1.2 * green + 0.2 * blue, 0.8 * (red - green), 0.6 * blue - 0.3 * (red + green)];
const apart = (one, other) => Math.hypot(...opponents(one.map((level, part) => level - other[part])));
const css = (levels) => `rgb(${levels.join(" ")})`;

// A name keeps the colour that it was first given: the one that it asks for if that is free, or else the furthest from all others.
function palette(reserved) {
  const given = new Map();
  const taken = [...reserved];
  const clearance = (choice) => Math.min(...taken.map((each) => apart(choice, each)));
  return (name, wanted) => {
    if (!given.has(name)) {
      const isFree = wanted && ![...given.values()].includes(wanted);
      given.set(name, isFree ? wanted : CHOICES.reduce((best, choice) => (clearance(choice) > clearance(best) ? choice : best)));
      if (taken.length < MOST_COLOURS) taken.push(given.get(name));
    }
    return given.get(name);
  };
}

const ofStage = palette(Object.values(PART_COLOURS));
ofStage("(untraced)", PART_COLOURS.untraced);

// The main stage of each role has the colour of its part of the time budget.
export const learnStages = (stages) => stages.forEach(([name, role]) => ofStage(name, PART_COLOURS[PART_OF_ROLE[role]]));
export const colour = (name) => css(ofStage(name));
export const partColour = (part) => css(PART_COLOURS[part]);
export const inkOn = (name) => (luminance(ofStage(name)) > 0.18 ? "#000" : "#fff");

// Lines are told apart within their own chart, which has its legend beside it. Red and amber are left to what is wrong.
const LINES = ["generating", "tools", "reward", "tail", "checkpoint", "other"];
export const lineColour = (number) => partColour(LINES[number % LINES.length]);
