// The instructions of `tensor_core.cuh` on the host, as the PTX manual defines them.

namespace stand_in {

struct Copy {
    u8* to;
    const void* from;
    u32 bytes;

    void run() { from ? __builtin_memcpy(to, from, bytes) : __builtin_memset(to, 0, bytes); }
};

// Runs `Operands::execute` on the operands of all 32 lanes.
template <class Operands> void as_warp(Operands& own) {
    auto instruction = [](void* const* lanes) {
        for (int lane = 0; lane < WARP; lane++) {
            if (!lanes[lane]) fail(DIVERGED);
        }
        Operands::execute(reinterpret_cast<Operands* const*>(lanes));
    };
    converge(WHOLE_WARP, instruction, &own);
}

template <bool TRANSPOSED> struct LoadMatrices {
    const u16* row;
    Fragment loaded;

    static void execute(LoadMatrices* const* lanes) {
        for (int matrix = 0; matrix < 4; matrix++) {
            auto at = [&](int i, int j) -> u32 {
                return TRANSPOSED ? lanes[8 * matrix + j]->row[i] : lanes[8 * matrix + i]->row[j];
            };
            for (int lane = 0; lane < WARP; lane++) {
                int i = lane / 4, j = lane % 4 * 2;
                lanes[lane]->loaded.pairs[matrix] = at(i, j) | at(i, j + 1) << 16;
            }
        }
    }
};

// A warp's 16×16 times 16×`N`.
template <class T, int N> struct Factors {
    float a[16][16];
    alignas(16) float b[16][N];

    static float half(u32 pair, int which) { return widen(T{u16(pair >> 16 * which)}); }

    void take_a(int lane, const Fragment& fragment) {
        for (int i = 0; i < 8; i++) {
            int row = lane / 4 + i / 2 % 2 * 8, column = lane % 4 * 2 + i % 2 + i / 4 * 8;
            a[row][column] = half(fragment.pairs[i / 2], i % 2);
        }
    }

    template <class Operands> void multiply(Operands* const* lanes, bool adds) const {
        using Four = float __attribute__((vector_size(16)));
        for (int row = 0; row < 16; row++) {
            for (int first = 0; first < N; first += 4) {
                Four product = {};
                for (int k = 0; k < 16; k++) {
                    product += a[row][k] * *reinterpret_cast<const Four*>(&b[k][first]);
                }
                for (int column = first; column < first + 4; column++) {
                    Operands* lane = lanes[row % 8 * 4 + column % 8 / 2];
                    float& sum = (row < 8 ? lane->upper : lane->lower)[column / 8 * 2 + column % 2];
                    sum = (adds ? sum : 0.0f) + product[column - first];
                }
            }
        }
    }
};

template <class T> struct WarpProduct {
    float *upper, *lower;
    Fragment a;
    u32 b[2];

    static void execute(WarpProduct* const* lanes) {
        Factors<T, 8> factors;
        for (int lane = 0; lane < WARP; lane++) {
            factors.take_a(lane, lanes[lane]->a);
            for (int i = 0; i < 4; i++) {
                int row = lane % 4 * 2 + i % 2 + i / 2 * 8;
                factors.b[row][lane / 4] = factors.half(lanes[lane]->b[i / 2], i % 2);
            }
        }
        factors.multiply(lanes, true);
    }
};

// An element of a line of 128 bytes, by a descriptor with the 128-byte swizzle.
template <class T> float described(u64 descriptor, int line, int element) {
    if (descriptor >> 46 != 1 << 16) fail(BAD_ADDRESS);
    u32 start = (descriptor & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    u32 address = start + line / 8 * stride + line % 8 * 128 + element * 2;
    return widen(*reinterpret_cast<T*>(shared_at(address ^ (address >> 7 & 7) << 4, 2)));
}

// One warp's quarter of a warpgroup's product. Without a descriptor, `a` is in registers.
template <class T, bool ROW_MAJOR> struct GroupProduct {
    float *upper, *lower;
    Fragment a;
    u64 a_descriptor, b;
    bool adds;

    void run() { as_warp(*this); }

    static void execute(GroupProduct* const* lanes) {
        const GroupProduct& first = *lanes[0];
        Factors<T, 64> factors;
        for (int lane = 0; lane < WARP; lane++) {
            const GroupProduct& own = *lanes[lane];
            if (own.b != first.b || own.a_descriptor != first.a_descriptor) fail(DIVERGED);
            factors.take_a(lane, own.a);
        }
        int top = threadIdx.x / WARP % 4 * 16;
        for (int k = 0; k < 16; k++) {
            for (int row = 0; first.a_descriptor && row < 16; row++) {
                factors.a[row][k] = described<T>(first.a_descriptor, top + row, k);
            }
            for (int n = 0; n < 64; n++) {
                factors.b[k][n] = described<T>(first.b, ROW_MAJOR ? k : n, ROW_MAJOR ? n : k);
            }
        }
        factors.multiply(lanes, first.adds);
    }
};

}  // namespace stand_in

DEVICE u32 shared_address(u32 offset) { return offset; }

// Until the copy lands, its target holds NaNs.
template <int BYTES> DEVICE void copy_async(u32 to, const void* from, bool present) {
    if (u64(from) % BYTES != 0) stand_in::fail(stand_in::BAD_ADDRESS);
    u8* target = stand_in::shared_at(to, BYTES);
    __builtin_memset(target, 0xff, BYTES);
    stand_in::defer(stand_in::COPIES, stand_in::Copy{target, present ? from : nullptr, BYTES});
}

DEVICE void commit_copies() { stand_in::commit(stand_in::COPIES); }

template <int PENDING> DEVICE void await_copies() { stand_in::complete(stand_in::COPIES, PENDING); }

template <bool TRANSPOSED> DEVICE Fragment load_fragment(u32 row) {
    auto* elements = reinterpret_cast<const u16*>(stand_in::shared_at(row, 16));
    stand_in::LoadMatrices<TRANSPOSED> own{elements, {}};
    stand_in::as_warp(own);
    return own.loaded;
}

template <class T>
DEVICE void warp_product(float* upper, float* lower, const Fragment& a, u32 b_top, u32 b_bottom) {
    stand_in::WarpProduct<T> own{upper, lower, a, {b_top, b_bottom}};
    stand_in::as_warp(own);
}

template <class T, bool ROW_MAJOR>
DEVICE void group_product(float* upper, float* lower, const Fragment& a, u64 b, bool adds) {
    stand_in::GroupProduct<T, ROW_MAJOR> product{upper, lower, a, 0, b, adds};
    stand_in::defer(stand_in::PRODUCTS, product);
}

template <class T, bool ROW_MAJOR>
DEVICE void group_product(float* upper, float* lower, u64 a, u64 b, bool adds) {
    stand_in::GroupProduct<T, ROW_MAJOR> product{upper, lower, {}, a, b, adds};
    stand_in::defer(stand_in::PRODUCTS, product);
}

DEVICE void commit_products() { stand_in::commit(stand_in::PRODUCTS); }

template <int PENDING> DEVICE void await_products() {
    stand_in::complete(stand_in::PRODUCTS, PENDING);
}

// These order what the host never reorders.
DEVICE void begin_products() {}
DEVICE void publish_to_products() {}
template <class T> DEVICE void pin(T&) {}
