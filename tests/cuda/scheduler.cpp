// Runs a grid on one CPU thread. Each warp runs as far as it can before the next starts, and the
// order of blocks, warps and lanes flips at every launch, so a missing barrier gives a wrong answer.
#define SCHEDULER
#include "emulator.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {
enum State { READY, AT_EXCHANGE, AT_BARRIER, DONE };
constexpr int STACK_BYTES = 64 * 1024, MAX_THREADS = 1024;

struct Fiber {
    void* resume[5];
    bool started;
    State state;
    int line, vote, exchanges;
} fibers[MAX_THREADS];

void* scheduler[5];
void (*thread_body)(void**);
void** thread_arguments;
unsigned long long given[2][MAX_THREADS];  // two sets, as a lane may run one exchange ahead
int votes;
bool backwards;
char failure[200];

void fail(const char* what, int line) {
    if (!*failure) snprintf(failure, sizeof failure, "%s, at line %d of the source", what, line);
}

// swapcontext would make a system call at each switch. noipa: other fibers change every register.
__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noipa)) void transfer(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void wait(State state, int line) {
    Fiber& fiber = fibers[threadIdx.x];
    fiber.state = state;
    fiber.line = line;
    transfer(fiber.resume, scheduler);
}

void fiber_main() {
    for (;;) {
        thread_body(thread_arguments);
        wait(DONE, 0);
    }
}

__attribute__((noipa)) void start(unsigned thread) {
    static char* stacks = (char*)malloc((size_t)MAX_THREADS * (STACK_BYTES + 320));
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks + (size_t)thread * (STACK_BYTES + 320);
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
    fibers[thread].started = true;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

unsigned nth(unsigned index, unsigned count) { return backwards ? count - 1 - index : index; }

bool together(const Fiber* first, unsigned count, const char* what) {
    for (const Fiber* fiber = first; fiber < first + count; fiber++)
        if (fiber->state != first->state || fiber->line != first->line)
            fail(what, first->line ? first->line : fiber->line);
    return !*failure;
}

void run_warp(unsigned first) {
    do {
        for (unsigned lane = 0; lane < 32; lane++) {
            Fiber& fiber = fibers[threadIdx.x = first + nth(lane, 32)];
            if (fiber.started) transfer(scheduler, fiber.resume);
            else start(threadIdx.x);
        }
    } while (together(fibers + first, 32, "part of a warp missed a shuffle or barrier") &&
             fibers[first].state == AT_EXCHANGE);
}

void run_block(unsigned threads) {
    for (unsigned thread = 0; thread < threads; thread++) fibers[thread].exchanges = 0;
    do {
        for (unsigned warp = 0; warp < threads / 32; warp++) run_warp(32 * nth(warp, threads / 32));
        votes = 0;
        for (unsigned thread = 0; thread < threads; thread++) votes += fibers[thread].vote;
    } while (together(fibers, threads, "part of a block missed a barrier") &&
             fibers[0].state == AT_BARRIER);
}

struct Location { const char* file; int line; };
}  // namespace

extern "C" {
int emulator_barrier(int vote, int line) {
    fibers[threadIdx.x].vote = vote != 0;
    wait(AT_BARRIER, line);
    return votes;
}

const unsigned long long* emulator_exchange(unsigned mask, unsigned long long mine, int line) {
    if (mask != ~0u) fail("only whole warps are emulated", line);
    unsigned long long* set = given[fibers[threadIdx.x].exchanges++ & 1];
    set[threadIdx.x] = mine;
    wait(AT_EXCHANGE, line);
    return set + threadIdx.x / 32 * 32;
}

const char* emulator_run(void (*thread)(void**), void** arguments, unsigned blocks,
                         unsigned threads, char* shared, char* shared_end) {
    if (threads == 0 || threads % 32 || threads > MAX_THREADS) return "bad block size";
    thread_body = thread;
    thread_arguments = arguments;
    gridDim = {blocks, 1, 1};
    blockDim = {threads, 1, 1};
    backwards = !backwards;
    *failure = 0;
    for (unsigned block = 0; block < blocks && !*failure; block++) {
        blockIdx.x = nth(block, blocks);
        memset(shared, 0x7b, shared_end - shared);
        run_block(threads);
    }
    if (!*failure) return nullptr;
    for (Fiber& fiber : fibers) fiber.started = false;
    return failure;
}

// What g++'s -fsanitize checks call. The thread stops there, before the access.
void __ubsan_handle_type_mismatch_v1(Location* at) {
    fail("misaligned access or null pointer", at->line);
    wait(DONE, 0);
}
void __ubsan_handle_out_of_bounds(Location* at) {
    fail("index out of bounds", at->line);
    wait(DONE, 0);
}
}
