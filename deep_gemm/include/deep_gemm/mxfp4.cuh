// MXFP4 weights as `prepare_mxfp4` leaves them, and their expansion to E4M3 in registers.
#pragma once

#include <deep_gemm/ptx/wgmma.cuh>

namespace deep_gemm {

// Eight rows by four groups of 32 values. Word i of a group has the codes of values 4i to 4i + 3 and of those 16 later,
// as one lane gives them to a wgmma: their magnitudes in nibble order, and the signs where the four bytes of the first
// and of the second register want them, at bits 7 and 3 of each byte.
// An exponent is a group's, relative to the row's scale, and already in E4M3's place.
struct alignas(16) Mxfp4Unit {
    uint4 codes[4][8];      // By group, then by row.
    uint32_t exponents[8];  // By row, then a byte for each group.
};

// What a group's codes mean. Nothing is promoted for each 32 values: the exponent goes into this table.
class Mxfp4Table {
public:
    // The E4M3 bytes of 0, 0.5, 1, 1.5 and of 2, 3, 4, 6.
    DG_DEVICE explicit Mxfp4Table(uint32_t exponent)
        : low_(exponent * 0x01010100 + 0x0c080000), high_(exponent * 0x01010101 + 0x1c181410) {}

    // The logic pipe sets the pace, so a dot product, which runs on another, picks out the upper codes.
    DG_DEVICE uint2 expand(uint32_t word) const {
        const uint32_t magnitudes = word & 0x77777777;
        return {look_up(magnitudes) | (word & 0x80808080),
                look_up(__dp2a_lo(magnitudes, 0x100u, 0u)) | (word << 4 & 0x80808080)};
    }

private:
    // `__byte_perm` would mask the selector again.
    DG_DEVICE uint32_t look_up(uint32_t selector) const {
        asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selector) : "r"(low_), "r"(high_));
        return selector;
    }

    uint32_t low_, high_;
};

}  // namespace deep_gemm
