"""Every number that decides whether something is a finding, each with its reason.

SQL reads one as `${NAME}`.
"""

# --- Everywhere

# Two hosts' clocks may differ by this much unnoticed.
CLOCK_SKEW_S = 0.05

# --- Peers and change

# The p-value that one diagnosis needs, over all its comparisons. A report has a dozen that compare.
RISK = 0.001
# The same for what raises no alarm: `compare`, a name in a table, or a second look at a finding.
LOOSE_RISK = 0.01
# Fewer values than this show no pattern.
MIN_SAMPLES = 5
# With fewer degrees of freedom, values say too little of how much they vary.
MIN_FREEDOM = 8
# The deviation of the logarithm of like times, where there are too few to measure it. A busy host gives this.
TIME_NOISE = 0.25
# Added to a time before its logarithm is taken. Shorter times differ by any ratio by chance.
TIME_FLOOR_S = 0.002
# Like machines differ by less, in speed or in what they are given.
PEER_RATIO = 1.25
# A worker that is so much slower wastes its device, even where the run does not wait for it.
WASTEFUL_RATIO = 1.5
# One time alone must be this many times its peers', since times have long tails.
SPIKE_RATIO = 2.5
# A single delay that is shorter can be a pause of the host, unless it is NOTABLE_RUN_SHARE of a short run.
MIN_SPIKE_S = 1.0
# A delay that recurs and is shorter is within what a scheduler adds.
MIN_LAG_S = 0.02
# Ranks that wait for less in all have met what a busy host does to any process.
MIN_WAIT_S = 0.2
# Routing by lot often gives one worker less than this multiple of its peers' load.
OVERLOAD_RATIO = 1.5
# Of a worker's calls, so many found no queue, however busy it is.
QUICKEST_SHARE = 0.02
# So many of a host's workers must be slow for the host to be.
HOST_SHARE = 0.75
# A level must hold for so many points, on each side of a change. Two can be a cold start or a validation.
MIN_RUN_LENGTH = 3
# Stages drift by less as a policy learns.
GROWTH_RATIO = 1.4
# Tokens explain growth if they grew by its ratio to this power, since attention costs more than linearly.
TOKENS_POWER = 0.7
# `compare` calls a smaller ratio the same.
COMPARE_RATIO = 1.1
# An allocator keeps this much without any leak.
MIN_LEAK_BYTES = 64e6
# Where there are no steps, memory may fill during this share of the run.
WARM_UP_SHARE = 0.2
# A rate of errors has risen when it is this many times what it was.
ERROR_RATIO = 5
# One step of staleness comes from a refit during a rollout. So many more than usual do not.
STALE_STEPS = 2
# A finding that costs a smaller share of the run is no warning, and a stage with less work is not compared.
NEGLIGIBLE_SHARE = 0.02
# From this share of a run, a loss matters: of its time, or of its rollouts or calls to failures.
NOTABLE_RUN_SHARE = 0.05
# With this share, one thing is as good as the whole.
NEARLY_ALL = 0.9
# For each kind of waste, the share of a task that is more than any run has. Easy and hard prompts are common.
WASTE_SHARES = {"equal_rewards": 0.6, "truncated": 0.35, "filtered": 0.35, "aborted": 0.35, "too_stale": 0.25}
# Such tasks must waste this share of the run's tokens, for a change of the data to be worth it.
WASTEFUL_RUN_SHARE = 0.15
# Fewer wasted rollouts can be two unlucky groups.
MIN_WASTED_ROLLOUTS = 16


# --- Time and its cost

# A share of a step or a span that is within the error of its measurement.
SLACK_SHARE = 0.05
# Of the run: a smaller cost is not worth a change to the job.
NOTABLE_SHARE = 0.1
# Of the run: every job syncs and saves, but a sound one spends less than this on either.
WASTEFUL_SHARE = 0.25
# In a run of a few seconds, any share may be start-up or a busy host.
WASTEFUL_S = 2.0
# Of two that are alike, one is always a little over half.
MOSTLY = 0.6
# Fewer calls say nothing of how long a stage usually takes.
MIN_TIMED_CALLS = 8
# A few calls with no count of tokens, such as those that failed, do not stop a comparison per token.
TOKENS_MISSING_SHARE = 0.1
# Of the rollouts' own time: a lighter stage cannot hide a queue that matters.
HEAVY_STAGE_SHARE = 0.2
# The times of like calls differ by at least this share, however exact a trace looks.
TIMING_NOISE = 0.03
# Of a stage's time: calls that waited less to start do not show a pool.
POOL_WAIT_SHARE = 0.05
# Of a pool's slots, in use while calls wait. It is below 1, since a slot is empty as it changes hands.
POOL_FULLNESS = 0.85
# Of a call's time: about what it takes to hand a slot or a result over.
HANDOVER_SHARE = 0.01
# Of a queue's calls: so many may be served out of turn, as they reach it in another order than they began.
OVERTAKING_SHARE = 0.1
# Between a call's time and the number that it finds in flight. With less, no queue is worth fitting.
QUEUE_CORRELATION = 0.3
# The logarithm of how much likelier one number of slots must make the calls' times: a million times.
POOL_LIKELIHOOD = 14.0
# Less their waits, queued calls are as quick as the first ones to within this ratio, or there is no queue.
POOL_SERVICE_RATIO = 1.5
# Of a call's time: an estimated wait that is shorter may be no more than a good fit to noise.
HIDDEN_WAIT_SHARE = 0.15
# Of the rollouts: `whatif` can do without the full lengths of so few.
ABORTED_SHARE = 0.02
# Requests are aborted up to this long before a refit's first span.
ABORT_LEAD_S = 1.0
# Any callback may hold an event loop for this long.
LOOP_HOLD_S = 0.003
# Of the time for which a loop was held: what ends so soon after was waiting for it.
LOOP_PROMPT_SHARE = 0.1
# Of the run: a loop that is held for less is not looked into.
LOOP_WALL_SHARE = 0.03
# Of a stage's time: with no other event of the loop in so much of it, the stage never yields.
LOOP_UNBROKEN_SHARE = 0.8
# A shorter call is no stall, whatever is usual: a busy host can do that to any call.
STALL_S = 1.0
# Times a long call of its task. Without tokens, a stall must be beyond any long response or hard problem.
STALL_RATIO = 30
# The same where tokens give a call's length, so that only its pace is in question.
STALL_RATIO_PER_TOKEN = 5
# Without tokens, fewer calls do not show a stage's tail.
MIN_STALL_CALLS = 20
# Fewer calls that outlive their callers are an accident, and no missing abort.
MIN_ORPHANS = 3
# Of an engine's samples with a queue: so many show its slots full. A level that is no limit is seldom met.
FULL_SAMPLES_SHARE = 0.2
# The clocks of sound GPUs under one load differ by less.
THROTTLE_RATIO = 1.15
# Fewer rollouts in a step, one after another, may be meant: the turns of one episode, or a smoke test.
MIN_SERIAL_ROLLOUTS = 4


# --- Learning

# So many prompts in a row with one score are more than sparse rewards give, down to a rate of 1 in 10.
MIN_CONSTANT_DRAWS = 32
# Of what a reward or a length was: with no more left, it has collapsed. Harder prompts leave more.
COLLAPSE_SHARE = 0.2
# Of what the entropy was: a policy that learns keeps more, or is paid for it.
ENTROPY_SHARE = 0.1
# Of the rollouts: truncation moves by less from one batch of prompts to the next.
TRUNCATION_JUMP = 0.3
# Shorter answers, such as a letter or a number, are often equally long.
MIN_COPY_TOKENS = 12
# Groups that are each of one length, with so many different lengths, have met no limit and are no chance.
MIN_COPIED_GROUPS = 6
# Between a sampler's and a trainer's log-probabilities, precision and kernels alone give less than this,
MIN_GAP = 0.04
# and rollouts that are a few steps old less than this.
LARGE_GAP = 0.15
# A sound run's gap moves by less.
GAP_RATIO = 4
# A sound mean is near 1.
MIN_IMPORTANCE_RATIO = 0.1
# A stage that becomes so much faster has stopped doing its work.
QUICKER_RATIO = 10


# --- Open work

# A process looks at its stacks and loops once a second, so a shorter wait is not seen for sure.
NOTICEABLE_S = 1.0
# A wait that provably cannot end needs no baseline, only time for the last lines to arrive.
SURE_WAIT_S = 3.0
# A busy host can keep any process waiting for about half of this.
MIN_OVERDUE_S = 2.0
# With nothing to compare with: longer than loading a model usually takes, and NCCL's own time limit.
NO_BASELINE_LIMIT_S = 600.0
# Ray, or a process on its way out, takes less than this to hand over what it holds.
HANDOVER_LIMIT_S = 20.0
# Failures this close are one. A launcher kills after 30 s those that it has asked to end.
CASCADE_S = 60.0
# A thread is at work if it uses this share of a core, or reads and writes so many bytes a second.
WORKING_CPU_SHARE = 0.05
WORKING_BYTES_A_SECOND = 1e5
# Fewer ended spans have no median worth the name.
MIN_BASELINE = 3
# Among so many tasks, a new one is likely to be like one of the others.
MANY_TASKS = 5
# The limit is the longest yet times (MARGIN + MARGIN_OF_FEW / sqrt(n)). Few say less than many.
MARGIN = 2
MARGIN_OF_FEW = 8
# A lognormal tail may raise it, to where one run in so many would reach,
TAIL_RUNS = 100
# but no further than this times the longest, since a few spans fit a tail badly.
MAX_MARGIN = 10
# In a first wave only the quick ones have ended.
FIRST_WAVE_MARGIN = 25
# Past this times the 95th percentile, and the longest yet, a span is worth a remark.
UNUSUAL_RATIO = 3
# A span this many times its upper quartile stalled. Lengths of responses differ by less.
STALL_OUTLIER_RATIO = 30
# Stalls at so many different times are the stage's habit, and so part of its baseline.
STALL_HABIT = 3
# What is usual for a stage is read from so many of its latest spans,
EXAMPLES = 100
# and holds for this share of them.
USUAL_SHARE = 0.8
# Fewer turns or tries than this are no loop, and twice as many are one whatever they cost.
MIN_REPEATS = 4
# More failed rollouts than this have a cause in common, and are no chance.
FEW_FAILURES = 4
# Several heartbeats, within which a loop that was blocked by two spans is blocked again and again.
LOOP_MEMORY_S = 10.0
# Growth that is worth telling of a process that died: more than caches and imports add.
FATAL_GROWTH_RATIO = 1.5
FATAL_GROWTH_BYTES = 50e6


# --- Processes

# A process is missed after this many heartbeats, and late after half as long. One may be lost to a busy host.
MISSED_HEARTBEATS = 3
# A heartbeat may be written this much after it is due, which matters where they are frequent.
HEARTBEAT_SLACK_S = 1.0
# NFS may keep a write from its server for 35 s, and a clock that nobody measured may be as far behind.
FILE_DELAY_S = 45.0
# A run that has been silent this long is taken to be over, though it did not say so.
RUN_OVER_AFTER_S = 3600.0
# A process's last line may be dated this much after another process's report of its death.
DEATH_REPORT_SLACK_S = 0.5
# A silent process on this machine is watched this long: time for 40 of the GIL's turns.
PROCESS_WATCH_S = 0.2
# A thread that waits for the GIL wakes every 5 ms to ask for it. Ours otherwise sleeps for 50 ms or more.
MAX_GIL_SLEEP_S = 0.01
# While it is watched, a thread may get a tick or two of CPU, or wake as often, and yet be idle.
MAX_IDLE_COUNT = 2
# Processes pause one after another, so pauses of tracing that are this close are one.
PAUSE_GAP_S = 1.0
# A smaller difference between two hosts' clocks changes no figure, and is not worth a note.
MIN_NOTED_SKEW_S = 0.005
