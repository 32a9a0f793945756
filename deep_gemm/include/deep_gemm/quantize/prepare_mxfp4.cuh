// Repacks a checkpoint's MXFP4 weights into `Mxfp4Unit`s and a scale for each row. A CTA takes eight rows, and reads
// them twice: first for each row's top exponent, and then, from the cache, to write them.
#pragma once

#include <deep_gemm/mxfp4.cuh>

namespace deep_gemm::quantize {

template <class Config>
struct PrepareMxfp4 {
    struct Rows {
        uint8_t* data;
        int64_t row_bytes, batch_bytes;

        DG_DEVICE uint8_t* at(int64_t batch, int64_t row) const { return data + batch * batch_bytes + row * row_bytes; }
    };

    struct Params {
        Rows codes, scales, units, row_scales;  // A row of `units` stands for eight of the others.
        int64_t scale_bytes;                    // From one group's scale to the next.
        int float_scales, n, groups, unit_rows;
    };

    static constexpr int kWarps = 8, kThreads = 32 * kWarps, kMinBlocks = 5;
    using Tops = int[kWarps][8];
    static constexpr int kSharedBytes = sizeof(Tops);

    // A warp takes a unit at a time. Lane `4 * row + step` reads that step's group of 32 values.
    static DG_DEVICE void run(const Params& params) {
        const int lane = lane_index(), warp = threadIdx.x / 32, blocks = ceil_div(params.groups, 4);
        const int batch = blockIdx.x / params.unit_rows, unit_row = blockIdx.x % params.unit_rows;
        const int row = unit_row * 8 + lane / 4, groups = row < params.n ? params.groups : 0;
        const uint4* const codes = reinterpret_cast<const uint4*>(params.codes.at(batch, row));
        const uint8_t* const scales = params.scales.at(batch, row);
        const auto load = [&](int block) {
            Group group{{}, params.float_scales ? kLeastFloat : 0};  // Padding must not raise the top exponent.
            if (const int index = 4 * block + lane % 4; index < groups) {
                const uint8_t* const scale = scales + index * params.scale_bytes;
                group.codes = codes[index];
                group.scale = params.float_scales ? *reinterpret_cast<const uint32_t*>(scale) : *scale;
            }
            return group;
        };

        wait_for_previous_grid();
        allow_next_grid();
        int top = 0;
        for (int first = warp; first < blocks; first += kWarps * kLoads) {
            Group loaded[kLoads];
#pragma unroll
            for (int i = 0; i < kLoads; ++i) loaded[i] = load(first + i * kWarps);
#pragma unroll
            for (const Group& group : loaded) {
                const int exponent = group.exponent(params.float_scales);
                if (!group.is_zero() || exponent == kNan) top = max(top, exponent);
            }
        }
        top = top_of_row(top);
        if (warp == 0 && lane % 4 == 0 && row < params.n) {
            *reinterpret_cast<uint32_t*>(params.row_scales.at(batch, row)) = row_scale_bits(top);
        }

        Mxfp4Unit* const units = reinterpret_cast<Mxfp4Unit*>(params.units.at(batch, unit_row));
        for (int block = warp; block < blocks; block += kWarps) {
            const Group group = load(block);
            const int distance = group.is_zero() ? 0 : top - group.exponent(params.float_scales);
            uint32_t words[4] = {
                __byte_perm(group.codes.x, group.codes.z, 0x5410), __byte_perm(group.codes.x, group.codes.z, 0x7632),
                __byte_perm(group.codes.y, group.codes.w, 0x5410), __byte_perm(group.codes.y, group.codes.w, 0x7632)};
            if (distance > kSpan) {
#pragma unroll
                for (uint32_t& word : words) word = halved(word, distance - kSpan);
            }
#pragma unroll
            for (uint32_t& word : words) word = with_signs_moved(word);
            units[block].codes[lane % 4][lane / 4] = {words[0], words[1], words[2], words[3]};
            reinterpret_cast<uint8_t*>(units[block].exponents)[lane] = 8 * (kSpan + 1 - min(distance, kSpan));
        }
    }

private:
    static constexpr int kLoads = 4, kNan = 255;
    static constexpr uint32_t kLeastFloat = 0x00400000;  // E8M0's least value, which is a denormal in FP32.
    static constexpr int kSpan = 11;  // E4M3's normal numbers hold every code under this many exponents below the top.

    struct Group {
        uint4 codes;
        uint32_t scale;

        DG_DEVICE bool is_zero() const { return ((codes.x | codes.y | codes.z | codes.w) & 0x77777777) == 0; }

        // As E8M0 has it. An FP32 scale that E8M0 cannot hold is NaN.
        DG_DEVICE int exponent(bool is_float) const {
            if (!is_float) return scale;
            if (scale == kLeastFloat) return 0;
            return scale != 0 && (scale & 0x807fffff) == 0 ? scale >> 23 : kNan;
        }
    };

    static DG_DEVICE int top_of_row(int top) {
        Tops& tops = dynamic_shared<Tops>();
        top = max(top, __shfl_xor_sync(kAllLanes, top, 1));
        top = max(top, __shfl_xor_sync(kAllLanes, top, 2));
        if (lane_index() % 4 == 0) tops[threadIdx.x / 32][lane_index() / 4] = top;
        __syncthreads();
#pragma unroll
        for (int warp = 0; warp < kWarps; ++warp) top = max(top, tops[warp][lane_index() / 4]);
        return top;
    }

    // 2^(top - 127 - 6), since the top group's codes expand to 64 times their values.
    static DG_DEVICE uint32_t row_scale_bits(int top) {
        return top == kNan ? 0x7fc00000 : top > 6 ? (top - 6) << 23 : 0x10000 << top;
    }

    // The codes nearest to these eight values over 2^times, with ties to even. Nibble i of a table is for magnitude i.
    static DG_DEVICE uint32_t halved(uint32_t word, int times) {
        const uint32_t table = times == 1   ? 0x54322100
                               : times == 2 ? 0x32211000
                               : times == 3 ? 0x21100000
                               : times == 4 ? 0x10000000
                                            : 0;
        uint32_t result = word & 0x88888888;
#pragma unroll
        for (int bit = 0; bit < 32; bit += 4) result |= (table >> 4 * (word >> bit & 7) & 7) << bit;
        return result;
    }

    // The signs of the first four codes go to bit 7 of each byte, and those of the others to bit 3.
    static DG_DEVICE uint32_t with_signs_moved(uint32_t word) {
        const uint32_t signs = word >> 3 & 0x11111111;
        return (word & 0x77777777) | __byte_perm(0x8000, 0, signs) | __byte_perm(0x0800, 0, signs >> 16);
    }
};

}  // namespace deep_gemm::quantize
