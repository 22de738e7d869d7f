// Runs a grid on one host thread: block after block, with a block's threads as fibers.
//
// A thread runs until it must wait, and a warp until the block's next barrier, so each gets as far
// ahead of the others as a GPU would ever let it. Every other block runs its threads backwards, and
// shared memory starts as NaNs. A missing barrier therefore shows as a wrong result.

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#define STAND_IN_LIBRARY
#include "stand_in.h"

__thread stand_in::Index threadIdx, blockIdx, blockDim, gridDim;

// `leave` saves the registers that a callee must keep, stores the stack pointer in `*from`, and
// returns into the context `to`. `fork` saves likewise, and calls `entry` on the empty stack `top`.
extern "C" void stand_in_leave(void** from, void* to);
extern "C" void stand_in_fork(void** from, void* top, void (*entry)());

#if defined(__x86_64__)
asm(R"(
    .pushsection .text
    .macro save_context
        .irp register, rbp, rbx, r12, r13, r14, r15
            push %\register
        .endr
        mov %rsp, (%rdi)
        mov %rsi, %rsp
    .endm
stand_in_fork:
    save_context
    call *%rdx
stand_in_leave:
    save_context
    .irp register, r15, r14, r13, r12, rbx, rbp
        pop %\register
    .endr
    ret
    .globl stand_in_fork, stand_in_leave
    .hidden stand_in_fork, stand_in_leave
    .popsection
)");
#elif defined(__aarch64__)
asm(R"(
    .pushsection .text
    .balign 4
    .macro each_pair move
        \move x19, x20, [sp, 0]
        \move x21, x22, [sp, 16]
        \move x23, x24, [sp, 32]
        \move x25, x26, [sp, 48]
        \move x27, x28, [sp, 64]
        \move x29, x30, [sp, 80]
        \move d8, d9, [sp, 96]
        \move d10, d11, [sp, 112]
        \move d12, d13, [sp, 128]
        \move d14, d15, [sp, 144]
    .endm
    .macro save_context
        sub sp, sp, 160
        each_pair stp
        mov x9, sp
        str x9, [x0]
        mov sp, x1
    .endm
stand_in_fork:
    save_context
    blr x2
stand_in_leave:
    save_context
    each_pair ldp
    add sp, sp, 160
    ret
    .globl stand_in_fork, stand_in_leave
    .hidden stand_in_fork, stand_in_leave
    .popsection
)");
#else
#error "the stand-in switches fibers on x86-64 and aarch64 only"
#endif

namespace stand_in {
namespace {

constexpr unsigned LANES = 32;
constexpr unsigned MOST_THREADS = 1024;
constexpr unsigned MOST_SHARED_BYTES = 227 << 10;
constexpr unsigned SHARED_ALIGNMENT = 1024;
// As f32, bf16 and f16, these bytes are NaNs.
constexpr unsigned char POISON = 0xff;

// A stack, or shared memory. An access just outside it faults.
class Fenced {
    static constexpr size_t FENCE = 64 << 10, BYTES = 256 << 10;
    unsigned char* mapping;

public:
    Fenced() {
        void* pages =
            mmap(nullptr, BYTES + 2 * FENCE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mapping = static_cast<unsigned char*>(pages);
        if (pages == MAP_FAILED || mprotect(mapping + FENCE, BYTES, PROT_READ | PROT_WRITE) != 0) {
            std::perror("the stand-in cannot map memory");
            std::abort();
        }
    }
    Fenced(const Fenced&) = delete;
    ~Fenced() { munmap(mapping, BYTES + 2 * FENCE); }

    unsigned char* end() const { return mapping + FENCE + BYTES; }
};

struct Thread {
    void* context;
    // What it waits for in its warp.
    unsigned mask;
    Instruction instruction;
    void* operands;
};

// A thread's unfinished tasks, each with the number of its group.
struct Backlog {
    std::vector<std::pair<unsigned, Task>> tasks;
    unsigned committed = 0;
};

// Sets of lanes.
struct Warp {
    unsigned live, waiting;
};

struct Block;
__thread Block* running;

// Runs one block at a time. A fiber starts thread after thread as plain calls, until one of them
// must wait. That one keeps the fiber, and a new fiber goes on.
struct Block {
    void (*run)(const void*);
    const void* kernel;
    unsigned size, shared_bytes;
    unsigned char* shared;
    bool backwards;

    Thread threads[MOST_THREADS];
    Backlog backlogs[MOST_THREADS][2];
    Warp warps[MOST_THREADS / LANES];
    unsigned started, live, at_barrier, current;
    // The threads that may go on, the next one last.
    unsigned ready[MOST_THREADS], ready_count;

    Fenced shared_pages;
    std::deque<Fenced> stacks;
    unsigned stacks_used;
    void* launcher;
    Outcome outcome;

    Outcome execute() {
        // The shared memory ends as near to its fence as its alignment allows.
        shared = shared_pages.end() - ((shared_bytes + SHARED_ALIGNMENT - 1) & -SHARED_ALIGNMENT);
        std::fill(shared, shared_pages.end(), POISON);
        for (unsigned first = 0; first < size; first += LANES) {
            warps[first / LANES] = {~0u >> (LANES - std::min(LANES, size - first)), 0};
        }
        started = at_barrier = ready_count = stacks_used = 0;
        live = size;
        pass_on(&launcher);
        auto untouched = [](unsigned char byte) { return byte == POISON; };
        bool inside = std::all_of(shared + shared_bytes, shared_pages.end(), untouched);
        return inside ? outcome : BAD_ADDRESS;
    }

    // The one that takes the given turn among `count`.
    unsigned in_turn(unsigned turn, unsigned count) const {
        return backwards ? count - 1 - turn : turn;
    }

    [[noreturn]] void end(Outcome how) {
        void* abandoned;
        outcome = how;
        stand_in_leave(&abandoned, launcher);
        __builtin_unreachable();
    }

    // Saves the caller in `context`, and runs whoever is next.
    void pass_on(void** context) {
        if (ready_count > 0) {
            threadIdx.x = current = ready[--ready_count];
            void** next = &threads[current].context;
            if (next != context) stand_in_leave(context, *next);
        } else if (started < size) {
            if (stacks_used == stacks.size()) stacks.emplace_back();
            // Staggered, so that the stacks' tops do not share a set of the cache.
            unsigned char* top = stacks[stacks_used].end() - stacks_used % LANES * 320;
            stacks_used++;
            stand_in_fork(context, top, [] { running->start_threads(); });
        } else {
            end(live == 0 ? FINISHED : DEADLOCK);
        }
    }

    void start_threads() {
        while (started < size && ready_count == 0) {
            threadIdx.x = current = in_turn(started++, size);
            for (Backlog& backlog : backlogs[current]) backlog.tasks.clear();
            run(kernel);
            retire();
        }
        void* abandoned;
        pass_on(&abandoned);
    }

    // Nobody waits for a thread that has returned.
    void retire() {
        Warp& warp = warps[current / LANES];
        warp.live &= ~(1u << current % LANES);
        live--;
        for (unsigned lanes = warp.waiting; lanes != 0; lanes &= warp.waiting & (lanes - 1)) {
            issue_if_converged((current & -LANES) + __builtin_ctz(lanes));
        }
        open_barrier_if_full();
    }

    void open_barrier_if_full() {
        if (at_barrier == 0 || at_barrier < live) return;
        at_barrier = 0;
        for (unsigned turn = size; turn-- > 0;) {
            unsigned thread = in_turn(turn, size);
            if (warps[thread / LANES].live >> thread % LANES & 1) ready[ready_count++] = thread;
        }
    }

    void issue_if_converged(unsigned thread) {
        const Thread& waiter = threads[thread];
        Warp& warp = warps[thread / LANES];
        unsigned first = thread & -LANES, group = waiter.mask & warp.live;
        if (group & ~warp.waiting) return;
        void* operands[LANES] = {};
        for (unsigned lane = 0; lane < LANES; lane++) {
            if (!(group >> lane & 1)) continue;
            const Thread& other = threads[first + lane];
            if (other.mask != waiter.mask) return;
            if (other.instruction != waiter.instruction) end(DIVERGED);
            operands[lane] = other.operands;
        }
        waiter.instruction(operands);
        warp.waiting &= ~group;
        for (unsigned turn = LANES; turn-- > 0;) {
            unsigned lane = in_turn(turn, LANES);
            if (group >> lane & 1) ready[ready_count++] = first + lane;
        }
    }
};

unsigned round_to_bf16(float value) {
    unsigned bits = __float_as_uint(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

unsigned round_to_f16(float value) {
    if (std::isnan(value)) return 0x7fff;
    unsigned sign = __float_as_uint(value) >> 16 & 0x8000;
    float size = std::fabs(value);
    if (size < 0x1p-14f) return sign | unsigned(std::rint(size * 0x1p24f));
    unsigned bits = __float_as_uint(size) - ((127 - 15) << 23);
    return sign | std::min((bits + 0xfff + (bits >> 13 & 1)) >> 13, 0x7c00u);
}

}  // namespace

Outcome launch(void (*run)(const void*), const void* kernel, Index grid, unsigned threads,
               unsigned shared_bytes) {
    auto within = [](unsigned count, unsigned most) { return 1 <= count && count <= most; };
    if (!within(grid.x, 0x7fffffff) || !within(grid.y, 0xffff) || !within(grid.z, 0xffff) ||
        !within(threads, MOST_THREADS) || shared_bytes > MOST_SHARED_BYTES) {
        return PAST_THE_LIMITS;
    }
    thread_local auto owned = std::make_unique<Block>();
    Block& block = *(running = owned.get());
    block.run = run;
    block.kernel = kernel;
    block.size = threads;
    block.shared_bytes = shared_bytes;
    block.backwards = false;
    gridDim = grid;
    blockDim = {threads, 1, 1};
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++) {
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++) {
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) {
                if (Outcome outcome = block.execute()) return outcome;
                block.backwards = !block.backwards;
            }
        }
    }
    return FINISHED;
}

void fail(Outcome outcome) { running->end(outcome); }

void converge(unsigned mask, Instruction instruction, void* operands) {
    Block& block = *running;
    unsigned own = 1u << block.current % LANES;
    if (!(mask & own)) block.end(DIVERGED);
    Thread& thread = block.threads[block.current];
    thread = {nullptr, mask, instruction, operands};
    block.warps[block.current / LANES].waiting |= own;
    block.issue_if_converged(block.current);
    block.pass_on(&thread.context);
}

unsigned shuffle(unsigned mask, unsigned bits, unsigned source) {
    struct Operands {
        unsigned given, source, taken;
    } own{bits, source, 0};
    auto exchange = [](void* const* lanes) {
        for (unsigned lane = 0; lane < LANES; lane++) {
            auto* to = static_cast<Operands*>(lanes[lane]);
            if (!to) continue;
            auto* from = static_cast<Operands*>(lanes[to->source]);
            to->taken = from ? from->given : POISON * 0x01010101u;
        }
    };
    converge(mask, exchange, &own);
    return own.taken;
}

unsigned char* shared_at(unsigned offset, unsigned bytes) {
    Block& block = *running;
    if (offset % bytes != 0 || size_t(offset) + bytes > block.shared_bytes) block.end(BAD_ADDRESS);
    return block.shared + offset;
}

void enqueue(Queue queue, const Task& task) {
    Backlog& backlog = running->backlogs[running->current][queue];
    backlog.tasks.emplace_back(backlog.committed, task);
}

void commit(Queue queue) { running->backlogs[running->current][queue].committed++; }

void complete(Queue queue, unsigned pending) {
    auto& [tasks, committed] = running->backlogs[running->current][queue];
    auto next = tasks.begin();
    for (; next != tasks.end() && committed - next->first > pending; ++next) {
        next->second.run(next->second);
    }
    tasks.erase(tasks.begin(), next);
}

}  // namespace stand_in

unsigned char* shared_memory() { return stand_in::running->shared; }

void __syncthreads() {
    stand_in::Block& block = *stand_in::running;
    block.at_barrier++;
    block.open_barrier_if_full();
    block.pass_on(&block.threads[block.current].context);
}

void __syncwarp(unsigned mask) {
    stand_in::converge(mask, [](void* const*) {}, nullptr);
}

unsigned __ballot_sync(unsigned mask, int predicate) {
    unsigned own = predicate != 0;
    auto vote = [](void* const* lanes) {
        unsigned votes = 0;
        for (unsigned lane = 0; lane < stand_in::LANES; lane++) {
            if (lanes[lane]) votes |= *static_cast<unsigned*>(lanes[lane]) << lane;
        }
        for (unsigned lane = 0; lane < stand_in::LANES; lane++) {
            if (lanes[lane]) *static_cast<unsigned*>(lanes[lane]) = votes;
        }
    };
    stand_in::converge(mask, vote, &own);
    return own;
}

unsigned pack_bf16(float low, float high) {
    return stand_in::round_to_bf16(low) | stand_in::round_to_bf16(high) << 16;
}

unsigned pack_f16(float low, float high) {
    return stand_in::round_to_f16(low) | stand_in::round_to_f16(high) << 16;
}

float unpack_f16(unsigned short bits) {
    unsigned size = bits & 0x7fff, sign = (bits & 0x8000u) << 16;
    if (size >= 0x7c00) return __uint_as_float(sign | 0x7f800000 | size << 13);
    return __uint_as_float(sign | size << 13) * 0x1p112f;
}
