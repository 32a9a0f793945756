// MXFP4 weights as `prepare_mxfp4` leaves them, and their expansion to E4M3 in registers.
#pragma once

#include <deep_gemm/ptx/wgmma.cuh>

namespace deep_gemm {

// Eight rows by 128 values of K. A word holds a lane's eight codes for one wgmma: their magnitudes in nibble order, and
// the signs where the four bytes of the first and of the second register want them, at bits 7 and 3 of each byte.
// An exponent is that of 32 values, relative to the row's scale, and already in E4M3's place.
struct alignas(16) Mxfp4Unit {
    uint4 codes[32];        // By lane, then by wgmma.
    uint32_t exponents[8];  // By row, then a byte for each wgmma.
};

// What a lane holds of a warp's 16 rows. Nothing is promoted for each 32 values: the exponent goes into the table.
class Mxfp4Codes {
public:
    DG_DEVICE Mxfp4Codes(const Mxfp4Unit* two, uint32_t lane) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const uint4 words = two[half].codes[lane];
            codes_[half][0] = words.x, codes_[half][1] = words.y, codes_[half][2] = words.z, codes_[half][3] = words.w;
            exponents_[half] = two[half].exponents[lane / 4];
        }
    }

    // The four registers of the wgmma for values `32 * step` to `32 * step + 31` of K.
    DG_DEVICE void expand(int step, uint32_t (&to)[4]) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            // The E4M3 bytes of 0, 0.5, 1, 1.5 and of 2, 3, 4, 6.
            const uint32_t exponent = permute(exponents_[half], 0, 0x4440 + step), word = codes_[half][step];
            const uint32_t low = exponent * 0x01010100 + 0x0c080000, high = exponent * 0x01010101 + 0x1c181410;
            const uint32_t magnitudes = word & 0x77777777;
            to[half] = permute(low, high, magnitudes) | (word & 0x80808080);
            to[2 + half] = permute(low, high, magnitudes >> 16) | (word << 4 & 0x80808080);
        }
    }

private:
    // `__byte_perm` would mask the selector again.
    DG_DEVICE static uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
        asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selector) : "r"(low), "r"(high));
        return selector;
    }

    uint32_t codes_[2][4], exponents_[2];
};

// The swap-AB main loop's hook: see `SharedWeights`.
struct Mxfp4Weights {
    static constexpr bool kInRegisters = true;

    template <class Stage>
    DG_DEVICE static RegisterTile fragments(const Stage* stage, TileAddress, int block, int row) {
        const Mxfp4Codes codes(reinterpret_cast<const Mxfp4Unit*>(stage->b[block]) + row / 8 + threadIdx.x / 32 % 4 * 2,
                               lane_index());
        RegisterTile tile;
#pragma unroll
        for (int step = 0; step < 4; ++step) codes.expand(step, tile.words[step]);
        tile.fence_operand();
        return tile;
    }
};

}  // namespace deep_gemm
