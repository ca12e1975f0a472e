"""The reward function of the verl jobs."""


def compute_score(solution_str, ground_truth, **unused):
    return float(f"It is {ground_truth}" in solution_str)
