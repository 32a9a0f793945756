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

// What a lane holds of a unit. Nothing is promoted for each 32 values: the exponent goes into the table.
class Mxfp4Codes {
public:
    DG_DEVICE Mxfp4Codes(const Mxfp4Unit& unit, uint32_t lane)
        : words_(unit.codes[lane]), exponents_(unit.exponents[lane / 4]) {}

    // The lane's two registers for values `32 * step` to `32 * step + 31` of K. The logic pipe sets the pace, so dot
    // products, which run on another, pick out the exponent and the upper codes.
    DG_DEVICE uint2 expand(int step) const {
        const uint32_t word = step == 0 ? words_.x : step == 1 ? words_.y : step == 2 ? words_.z : words_.w;
        const uint32_t exponent = __dp4a(exponents_, 1u << 8 * step, 0u), magnitudes = word & 0x77777777;
        // The E4M3 bytes of 0, 0.5, 1, 1.5 and of 2, 3, 4, 6.
        const uint32_t low = exponent * 0x01010100 + 0x0c080000, high = exponent * 0x01010101 + 0x1c181410;
        return {permute(low, high, magnitudes) | (word & 0x80808080),
                permute(low, high, __dp2a_lo(magnitudes, 0x100u, 0u)) | (word << 4 & 0x80808080)};
    }

private:
    // `__byte_perm` would mask the selector again.
    DG_DEVICE static uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
        asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selector) : "r"(low), "r"(high));
        return selector;
    }

    uint4 words_;
    uint32_t exponents_;
};

}  // namespace deep_gemm
