// What a GPU gives a kernel, on the host, so that tests run the kernels' own sources without one.
//
// It comes before `prelude.cuh`, and includes nothing, so that a unit compiles at once.
// `stand_in.cpp` is the library behind it.

#define STAND_IN
#define DEVICE inline
#define UNROLL
#define __shared__ static thread_local
#define __align__(bytes) __attribute__((aligned(bytes)))

// `name` runs the whole grid on the calling thread, and returns a `stand_in::Outcome`.
#define KERNEL(name, words, ...)                                                             \
    static_assert(sizeof(__VA_ARGS__) == 8 * words, "the arguments do not fill the kernel"); \
    extern "C" int name(const void* arguments, u32 x, u32 y, u32 z, u32 threads, u32 bytes) { \
        if (threads != __VA_ARGS__::THREADS) return stand_in::WRONG_THREADS;                 \
        auto run = [](const void* kernel) { static_cast<const __VA_ARGS__*>(kernel)->run(); }; \
        return stand_in::launch(run, arguments, {x, y, z}, threads, bytes);                  \
    }

namespace stand_in {

enum Outcome {
    FINISHED = 0,
    WRONG_THREADS = 1,
    // Threads wait for others that never come.
    DEADLOCK = 2,
    // No GPU takes this grid, this block or this much shared memory.
    PAST_THE_LIMITS = 3,
    // A warp's lanes met in different instructions, or one is missing from its own mask.
    DIVERGED = 4,
    // An access was misaligned, or went past the block's shared memory.
    BAD_ADDRESS = 5,
};

struct Index {
    unsigned x, y, z;
};

Outcome launch(void (*run)(const void*), const void* kernel, Index grid, unsigned threads,
               unsigned shared_bytes);

// Ends the launch from inside a kernel.
[[noreturn]] void fail(Outcome outcome);

// An instruction of a warp. It gets each lane's operands, or null for a lane that takes no part.
using Instruction = void (*)(void* const* lanes);

// Waits for the lanes of `mask`, then has `instruction` run once for them all.
void converge(unsigned mask, Instruction instruction, void* operands);

unsigned shuffle(unsigned mask, unsigned bits, unsigned source);

// The `bytes` at an offset into the dynamic shared memory, which is a multiple of `bytes`.
unsigned char* shared_at(unsigned offset, unsigned bytes);

// Asynchronous work is committed in groups, and happens as late as it may: when its thread waits
// for it. Each thread has one queue for its copies and one for its products.
enum Queue { COPIES, PRODUCTS };

struct Task {
    void (*run)(Task&);
    alignas(8) unsigned char operands[56];
};

void enqueue(Queue queue, const Task& task);
void commit(Queue queue);
// Runs every group but the latest `pending`.
void complete(Queue queue, unsigned pending);

template <class Work> void defer(Queue queue, const Work& work) {
    static_assert(sizeof work <= sizeof Task::operands);
    Task task{[](Task& self) { reinterpret_cast<Work*>(self.operands)->run(); }, {}};
    __builtin_memcpy(task.operands, &work, sizeof work);
    enqueue(queue, task);
}

}  // namespace stand_in

extern __thread stand_in::Index threadIdx, blockIdx, blockDim, gridDim;

unsigned char* shared_memory();

void __syncthreads();
void __syncwarp(unsigned mask = ~0u);
unsigned __ballot_sync(unsigned mask, int predicate);

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
    unsigned lane = (threadIdx.x & 31 & -width) | (source & (width - 1));
    unsigned bits = stand_in::shuffle(mask, __builtin_bit_cast(unsigned, value), lane);
    return __builtin_bit_cast(T, bits);
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip) {
    return __shfl_sync(mask, value, threadIdx.x ^ flip);
}

// One thread runs at a time.
inline unsigned atomicAdd(unsigned* total, unsigned term) { return (*total += term) - term; }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

unsigned pack_bf16(float low, float high);
unsigned pack_f16(float low, float high);
float unpack_f16(unsigned short bits);

// The library has these from the system's headers.
#ifndef STAND_IN_LIBRARY
extern "C" {
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
float fabsf(float) noexcept;
float floorf(float) noexcept;
float sinf(float) noexcept;
float cosf(float) noexcept;
float erff(float) noexcept;
float powf(float, float) noexcept;
float expf(float) noexcept;
float exp2f(float) noexcept;
float logf(float) noexcept;
float log2f(float) noexcept;
float sqrtf(float) noexcept;
float tanhf(float) noexcept;
double pow(double, double) noexcept;
double sqrt(double) noexcept;
}

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }

inline float __fmul_rn(float a, float b) { return a * b; }
inline int __float2int_rz(float x) {
    return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : int(fmaxf(x, -0x1p31f));
}
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }

// A GPU flushes a subnormal power to zero, and a subnormal reciprocal too.
inline float quick_exp2(float x) { return x < -126.0f ? 0.0f : exp2f(x); }
inline float __fdividef(float x, float y) { return fabsf(y) > 0x1p126f ? x * 0.0f : x / y; }
#endif
