// The instructions that feed and drive tensor cores. Those of warpgroups need sm_90a, and the rest
// sm_80. `tensor_core_stand_in.cuh` says in plain code what each does.
//
// A place in shared memory is an offset into `shared_memory()`. Of a warp's 16 rows of sums, a lane
// has row `lane / 4` in `upper` and the row 8 below it in `lower`, and of every 8 columns the two
// from `lane % 4 * 2` on.

#pragma once
#include "prelude.cuh"

// A lane's share of four 8×8 matrices of 16-bit elements. As a 16×16 operand they are the upper
// left, the lower left, the upper right and the lower right.
struct Fragment {
    u32 pairs[4];
};

#ifdef STAND_IN
#include "tensor_core_stand_in.cuh"
#else
template <class T> constexpr bool IS_BF16 = false;
template <> constexpr bool IS_BF16<bf16> = true;

DEVICE u32 shared_address(u32 offset) {
    return u32(__cvta_generic_to_shared(shared_memory())) + offset;
}

// Starts a copy of 4 or 16 bytes, or of zeros if they are not `present`.
template <int BYTES> DEVICE void copy_async(u32 to, const void* from, bool present) {
    u32 address = shared_address(to), read = present ? BYTES : 0;
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(address), "l"(from), "r"(read) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                     :: "r"(address), "l"(from), "n"(BYTES), "r"(read) : "memory");
    }
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's groups of copies, but for the latest `PENDING`.
template <int PENDING> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// Each lane names a row of 16 bytes, and 8 neighbouring lanes so name one matrix.
template <bool TRANSPOSED> DEVICE Fragment load_fragment(u32 row) {
    Fragment f;
#define LDMATRIX(how)                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])  \
                 : "r"(shared_address(row)) : "memory")
    if constexpr (TRANSPOSED) LDMATRIX(".trans"); else LDMATRIX("");
#undef LDMATRIX
    return f;
}

#define SUMS_4(i) "+f"(upper[i]), "+f"(upper[i + 1]), "+f"(lower[i]), "+f"(lower[i + 1])
#define SUMS_32 \
    SUMS_4(0), SUMS_4(2), SUMS_4(4), SUMS_4(6), SUMS_4(8), SUMS_4(10), SUMS_4(12), SUMS_4(14)
#define FRAGMENT(a) "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3])

// Adds `a`, 16×16, times `b`, 16×8, to a warp's sums.
template <class T>
DEVICE void warp_product(float* upper, float* lower, const Fragment& a, u32 b_top, u32 b_bottom) {
#define MMA(types)                                                           \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 "               \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
        : SUMS_4(0) : FRAGMENT(a), "r"(b_top), "r"(b_bottom))
    if constexpr (IS_BF16<T>) MMA("bf16.bf16"); else MMA("f16.f16");
#undef MMA
}

#define WGMMA(types, adds, operands, ...)                                                  \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0; "                      \
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32." types " {"                  \
                 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "  \
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, "  \
                 "%30, %31}, " operands "; }"                                              \
                 : SUMS_32 : __VA_ARGS__ : "memory")
#define TYPED_WGMMA(...) \
    if constexpr (IS_BF16<T>) WGMMA("bf16.bf16", __VA_ARGS__); else WGMMA("f16.f16", __VA_ARGS__)

// Starts `a`, 64×16, times `b`, 16×64, for a warpgroup, whose four warps have 16 rows each. Unless
// it `adds`, the product replaces the sums. `b` is a descriptor of a matrix that lies row by row
// if `ROW_MAJOR`, and else column by column.
template <class T, bool ROW_MAJOR>
DEVICE void group_product(float* upper, float* lower, const Fragment& a, u64 b, bool adds) {
    TYPED_WGMMA("%37", "{%32, %33, %34, %35}, %36, adds, 1, 1, %38", FRAGMENT(a), "l"(b),
                "r"(int(adds)), "n"(int(ROW_MAJOR)));
}

// The same, with a descriptor of `a`, which lies row by row.
template <class T, bool ROW_MAJOR>
DEVICE void group_product(float* upper, float* lower, u64 a, u64 b, bool adds) {
    TYPED_WGMMA("%34", "%32, %33, adds, 1, 1, 0, %35", "l"(a), "l"(b), "r"(int(adds)),
                "n"(int(ROW_MAJOR)));
}

#undef TYPED_WGMMA
#undef WGMMA
#undef FRAGMENT
#undef SUMS_32
#undef SUMS_4

// Lets the products that follow see what this thread has put in registers.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Lets products see what this thread has put in shared memory, from the next barrier on.
DEVICE void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving work on a register past the start or the end of a product.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value) :: "memory"); }
#endif
