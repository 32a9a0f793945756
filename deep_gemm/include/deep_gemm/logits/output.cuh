// The matrix of logits, in FP32 or BF16. Its rows start at multiples of 1024 bytes.
#pragma once

#include <deep_gemm/common.cuh>

namespace deep_gemm::logits {

struct Output {
    uint8_t* address;
    int64_t pitch;  // In bytes.
    int rows, columns;
    int element_bytes;

    DG_DEVICE uint8_t* at(int row, int column) const { return address + row * pitch + int64_t(column) * element_bytes; }

    // Sets element `index` after `first`, if it is below `count`. Predicates keep branches out of the main loop.
    DG_DEVICE void store(uint8_t* first, uint32_t index, uint32_t count, float value) const {
        asm volatile(
            "{ .reg .pred wide, fp32, bf16; .reg .b32 rounded; .reg .b64 to;\n"
            "setp.eq.u32 wide, %4, 4; setp.lt.and.u32 fp32, %1, %2, wide; setp.lt.and.u32 bf16, %1, %2, !wide;\n"
            "mad.wide.u32 to, %1, %4, %0; cvt.rn.bf16x2.f32 rounded, %3, %3;\n"
            "@fp32 st.global.f32 [to], %3; @bf16 st.global.b16 [to], rounded; }"
            :
            : "l"(first), "r"(index), "r"(count), "f"(value), "r"(element_bytes));
    }

    // The warp sets the columns from `begin` up to `end`, if there are any, to minus infinity.
    DG_DEVICE void clean(int row, int begin, int end) const {
        constexpr int kRun = 8;  // Elements that make whole vectors in either type.
        constexpr uint32_t kFp32 = 0xff800000, kTwoBf16 = 0xff80ff80;
        if (begin >= end) return;
        const int lane = lane_index();
        const int body = min(round_up(begin, kRun), end), tail = max(end / kRun * kRun, body);
        store(at(row, begin), lane, body - begin, __uint_as_float(kFp32));
        store(at(row, tail), lane, end - tail, __uint_as_float(kFp32));

        const uint32_t word = element_bytes == 4 ? kFp32 : kTwoBf16;
        uint4* const vectors = reinterpret_cast<uint4*>(at(row, body));
#pragma unroll 2
        for (int i = lane; i < (tail - body) * element_bytes / 16; i += 32) vectors[i] = {word, word, word, word};
    }
};

}  // namespace deep_gemm::logits
