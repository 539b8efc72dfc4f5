"""The thresholds at which the evaluator changes strategy. No result depends on them, and the tests vary them all."""

# Rows per frame: enough to amortise the overhead of a NumPy call, and few enough to stay in the CPU cache.
CHUNK_ROWS = 2**17
# The memory that a set or index may use for direct addressing, before it falls back to a hash table.
DIRECT_BYTES = 2**21
DIRECT_BYTES_PER_ROW = 64
# The target number of result rows per partition of a recursion.
PARTITION_ROWS = 2**20
# The delta size that outweighs the fixed cost of a round. A recursion is partitioned once it is reached.
PARTITION_DELTA = 2**15
# The minimum number of small rounds before path doubling starts.
DOUBLING_ROUNDS = 24
# The output size from which a step justifies reordering joins, deduplicating frames or using threads.
LARGE_ROWS = 2**15
# The matches per row from which a join may pack a column into bitsets.
BITSET_FAN_OUT = 4
# Bitsets are used only if the matches per row, times the mean rows per bitset, reach this.
BITSET_GAIN = 64
# The number of rows that are probed to estimate the size of a join.
SAMPLE_ROWS = 512
# The matches per row from which a join with a comparison uses a range index.
RANGE_JOIN_FAN_OUT = 16
