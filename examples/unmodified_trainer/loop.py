from dataclasses import dataclass


@dataclass
class Episode:
    key: str
    problem: dict


def act(observation):
    return observation % 2


def play(episode):
    return {"score": float(act(episode.problem["number"]))}


class Trainer:
    iteration = 0

    def step(self):
        problems = [{"number": 2 * self.iteration + offset} for offset in range(2)]
        episodes = [Episode(f"{problem['number']}-{n}", problem) for problem in problems for n in range(2)]
        scores = [play(episode)["score"] for episode in episodes]
        self.iteration += 1
        return sum(scores) / len(scores)
