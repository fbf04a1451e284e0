/* MPI's side of compare.py: the same work as `hccl-rs bench`, timed by the same rule.
 *
 *   mpirun -n RANKS mpi_peer OPERATION unchanged|refilled BYTES...
 *
 * Prints a JSON line per size, and aborts on a wrong result.
 */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define WORLD MPI_COMM_WORLD
#define TWO_MIB ((size_t)2 << 20)
#define PUT_FLOATS (32 * 1024 / (int)sizeof(float))

/* These four are those of src/bench/timing.rs. */
#define BATCH_SECONDS 0.0005
#define SIZE_SECONDS 0.1
#define FEWEST_BATCHES 5
#define MOST_BATCHES 101

struct job {
    int me, ranks;
    int count; /* floats in the larger buffer */
    int share; /* a rank's part of them */
    float *in, *out, *original;
    MPI_Win window;
};

static _Noreturn void die(const char *why) {
    fprintf(stderr, "mpi_peer: %s\n", why);
    MPI_Abort(WORLD, 1);
    exit(1);
}

/* Whole numbers, with a prime period, whose sums over ranks have a closed form. */
static float datum(int rank, int index) { return (float)(index % 997 + 1000 * rank); }
static float total(int ranks, int index) { return (float)(ranks * (index % 997) + 500 * ranks * (ranks - 1)); }

/* Each operation has a function that runs it, and one that gives its output's element i. */

static void all_reduce(struct job *j) { MPI_Allreduce(j->in, j->out, j->count, MPI_FLOAT, MPI_SUM, WORLD); }
static float all_reduced(const struct job *j, int i) { return total(j->ranks, i); }

static void reduce_scatter(struct job *j) {
    MPI_Reduce_scatter_block(j->in, j->out, j->share, MPI_FLOAT, MPI_SUM, WORLD);
}
static float reduce_scattered(const struct job *j, int i) {
    return i < j->share ? total(j->ranks, j->me * j->share + i) : 0;
}

static void all_gather(struct job *j) {
    MPI_Allgather(j->in, j->share, MPI_FLOAT, j->out, j->share, MPI_FLOAT, WORLD);
}
static float all_gathered(const struct job *j, int i) { return datum(i / j->share, i % j->share); }

static void all_to_all(struct job *j) {
    MPI_Alltoall(j->in, j->share, MPI_FLOAT, j->out, j->share, MPI_FLOAT, WORLD);
}
static float exchanged(const struct job *j, int i) {
    return datum(i / j->share, j->me * j->share + i % j->share);
}

/* HCCL's root and senders wait for their receivers, so these two use MPI's synchronous sends. */
static void broadcast(struct job *j) {
    if (j->me != 0) {
        MPI_Recv(j->out, j->count, MPI_FLOAT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        return;
    }
    MPI_Request sends[j->ranks];
    for (int to = 1; to < j->ranks; to++) MPI_Issend(j->in, j->count, MPI_FLOAT, to, 0, WORLD, &sends[to]);
    for (int to = 1; to < j->ranks; to++) MPI_Wait(&sends[to], MPI_STATUS_IGNORE);
}
static float from_root(const struct job *j, int i) { return j->me == 0 ? 0 : datum(0, i); }

static void ping_pong(struct job *j) {
    for (int sender = 0; sender < 2; sender++) {
        if (j->me == sender)
            MPI_Ssend(j->in, j->count, MPI_FLOAT, !sender, 0, WORLD);
        else
            MPI_Recv(j->out, j->count, MPI_FLOAT, sender, 0, WORLD, MPI_STATUS_IGNORE);
    }
}
static float from_partner(const struct job *j, int i) { return datum(!j->me, i); }

/* Blocks land in reverse order, so no two puts can be merged. */
static int mirrored(const struct job *j, int start) { return j->count - PUT_FLOATS - start; }
static void put(struct job *j) {
    if (j->me == 1) return;
    for (int start = 0; start < j->count; start += PUT_FLOATS)
        MPI_Put(j->in + start, PUT_FLOATS, MPI_FLOAT, 1, mirrored(j, start), PUT_FLOATS, MPI_FLOAT, j->window);
    MPI_Win_flush(1, j->window);
}
static float was_put(const struct job *j, int i) {
    return j->me == 1 ? datum(0, mirrored(j, i - i % PUT_FLOATS) + i % PUT_FLOATS) : 0;
}

static void copy(struct job *j) { memcpy(j->out, j->in, j->count * sizeof(float)); }
static float copied(const struct job *j, int i) { return datum(j->me, i); }

static const struct operation {
    const char *name;
    void (*run)(struct job *);
    float (*answer)(const struct job *, int);
    bool pair_only, root_only_input;
} OPERATIONS[] = {
    {"all-reduce", all_reduce, all_reduced, false, false},
    {"reduce-scatter", reduce_scatter, reduce_scattered, false, false},
    {"all-gather", all_gather, all_gathered, false, false},
    {"all-to-all", all_to_all, exchanged, false, false},
    {"broadcast", broadcast, from_root, false, true},
    {"ping-pong", ping_pong, from_partner, true, false},
    {"put", put, was_put, true, true},
    {"memcpy", copy, copied, false, false},
    {0},
};

/* Huge pages make MPI up to four times as fast at large sizes. */
static float *huge_zeros(int count) {
    size_t bytes = (count * sizeof(float) / TWO_MIB + 1) * TWO_MIB;
    float *memory = aligned_alloc(TWO_MIB, bytes);
    if (!memory) die("out of memory");
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memset(memory, 0, bytes);
}

/* The slowest rank's seconds for a batch. */
static double batch(const struct operation *op, struct job *j, size_t refill_bytes, long calls) {
    MPI_Barrier(WORLD);
    double start = MPI_Wtime(), slowest;
    while (calls--) {
        if (refill_bytes) memcpy(j->in, j->original, refill_bytes);
        op->run(j);
    }
    double mine = MPI_Wtime() - start;
    MPI_Allreduce(&mine, &slowest, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return slowest;
}

static double median_seconds(const struct operation *op, struct job *j, size_t refill_bytes) {
    long calls = 2;
    batch(op, j, refill_bytes, calls);
    for (int long_enough = 0; long_enough < 2;) {
        if (batch(op, j, refill_bytes, calls) >= BATCH_SECONDS)
            long_enough++;
        else
            long_enough = 0, calls *= 2;
    }
    double sorted[MOST_BATCHES], elapsed = 0;
    int taken = 0;
    do {
        double seconds = batch(op, j, refill_bytes, calls);
        int place = taken++;
        for (; place > 0 && sorted[place - 1] > seconds; place--) sorted[place] = sorted[place - 1];
        sorted[place] = seconds;
        elapsed += seconds;
    } while (taken < FEWEST_BATCHES || (taken < MOST_BATCHES && elapsed < SIZE_SECONDS));
    return sorted[taken / 2] / calls;
}

static void measure(const struct operation *op, struct job j, bool refill, long bytes) {
    long grain = sizeof(float) * (op->run == put ? PUT_FLOATS : j.ranks);
    if (bytes <= 0 || bytes > 1L << 30 || bytes % grain) die("a size must divide evenly, up to 1 GiB");
    j.count = bytes / sizeof(float);
    j.share = j.count / j.ranks;
    int inputs = op->root_only_input && j.me != 0 ? 0 : op->run == all_gather ? j.share : j.count;
    j.in = huge_zeros(inputs);
    j.original = huge_zeros(refill ? inputs : 0);
    for (int i = 0; i < inputs; i++) j.in[i] = datum(j.me, i);
    size_t refill_bytes = refill ? inputs * sizeof(float) : 0;
    memcpy(j.original, j.in, refill_bytes);
    if (op->run == put) {
        MPI_Win_allocate(bytes, sizeof(float), MPI_INFO_NULL, WORLD, &j.out, &j.window);
        memset(j.out, 0, bytes);
        MPI_Win_lock_all(0, j.window);
    } else {
        j.out = huge_zeros(j.count);
    }

    double seconds = median_seconds(op, &j, refill_bytes) / (op->run == ping_pong ? 2 : 1);

    if (op->run == put) MPI_Win_sync(j.window);
    for (int i = 0; i < j.count; i++)
        if (j.out[i] != op->answer(&j, i)) die("wrong result");
    if (j.me == 0) printf("{\"bytes\": %ld, \"time_us\": %.4f}\n", bytes, seconds * 1e6);
    if (op->run == put) {
        MPI_Win_unlock_all(j.window);
        MPI_Win_free(&j.window);
    } else {
        free(j.out);
    }
    free(j.original);
    free(j.in);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    struct job job = {0};
    MPI_Comm_rank(WORLD, &job.me);
    MPI_Comm_size(WORLD, &job.ranks);
    if (argc < 4) die("usage: mpi_peer OPERATION unchanged|refilled BYTES...");
    const struct operation *op = OPERATIONS;
    while (op->name && strcmp(op->name, argv[1])) op++;
    if (!op->name) die("no such operation");
    if (op->pair_only && job.ranks != 2) die("this operation takes 2 ranks");
    for (char **size = argv + 3; *size; size++) measure(op, job, !strcmp(argv[2], "refilled"), atol(*size));
    return MPI_Finalize();
}
