// Finds the scale of every block in a tile.
//
// A line is a row or a column of the tile, whichever way the blocks run. A block is one segment of a line or, if it is
// square, the same segment of several neighbouring columns.
#pragma once

#include <deep_gemm/quantize/elements.cuh>
#include <deep_gemm/quantize/patch.cuh>

namespace deep_gemm::quantize {

// The shape of the blocks, and where their scales go.
struct Scales {
    float* address;
    int64_t line_stride, segment_stride;  // In words.
    int along_rows;
    int length_log2;  // From 3 to 7.
    int width_log2;   // 0, or `length_log2` for square blocks, which run along columns.
    int power_of_two;
    int packed;  // A word holds the exponents of four segments.

    // `line` and `position` locate the block's first element in the matrix, whose lines are `line_length` long.
    DG_DEVICE void store(float scale, int64_t line, int64_t position, int64_t line_length) const {
        const int64_t segment = position >> length_log2;
        float* word = address + (line >> width_log2) * line_stride + (packed ? segment / 4 : segment) * segment_stride;
        if (!packed) {
            *word = scale;
            return;
        }
        constexpr uint8_t kExponentOfOne = 127;
        const bool is_last = position + (1 << length_log2) >= line_length;
        uint8_t* exponents = reinterpret_cast<uint8_t*>(word);
        const int index = segment & 3;
        exponents[index] = __float_as_uint(scale) >> 23;
#pragma unroll
        for (int padding = 1; padding < 4; ++padding) {
            if (is_last && padding > index) exponents[padding] = kExponentOfOne;
        }
    }
};

// One value for each line through a thread's patch.
struct LineValues {
    float values[8];
};

// Lives in shared memory. Each thread contributes the maxima of the lines through its patch; one thread for each
// segment reduces them and divides, so no thread repeats the divisions of its neighbours.
template <class Words>
struct alignas(kVectorBytes) BlockScaler {
    using Patch = quantize::Patch<typename Words::Bits>;

    // By patch along the line, then by line. The padding puts neighbouring patches on different banks.
    float cells[Patch::kAcross][kTileSize + 4];
    static_assert(Patch::kAcross >= Patch::kDown);

    // Stores the scales of the tile at (`row`, `column`), and returns the reciprocals that this thread's patch needs.
    // All threads call it, and pass another barrier before they call it again.
    template <bool kAlongRows>
    DG_DEVICE LineValues multipliers(const Patch& patch, const Scales& scales, const Source& source, int64_t row,
                                     int64_t column) {
        constexpr int kLines = kAlongRows ? Patch::kRows : Patch::kColumns;
        constexpr int kPatchLength = kAlongRows ? Patch::kColumns : Patch::kRows;
        const int along = kAlongRows ? Patch::across() : Patch::down();
        const int first_line = (kAlongRows ? Patch::down() : Patch::across()) * kLines;
        const int span = (1 << scales.length_log2) / kPatchLength;

        LineValues lines = kAlongRows ? row_maxima(patch) : column_maxima(patch, 1 << scales.width_log2);
#pragma unroll
        for (int i = 0; i < kLines; i += 4) {
            const float* v = lines.values + i;
            *reinterpret_cast<float4*>(&cells[along][first_line + i]) = {v[0], v[1], v[2], v[3]};
        }
        __syncthreads();  // Orders the maxima before their reduction.
        if constexpr (kAlongRows) {
            reduce_segments(scales, span, row, source.rows, column, source.columns);
        } else {
            reduce_segments(scales, span, column, source.columns, row, source.rows);
        }
        __syncthreads();  // Orders the reciprocals before their use.
#pragma unroll
        for (int i = 0; i < kLines; i += 4) {
            const float4 v = *reinterpret_cast<const float4*>(&cells[along & -span][first_line + i]);
            lines.values[i] = v.x, lines.values[i + 1] = v.y, lines.values[i + 2] = v.z, lines.values[i + 3] = v.w;
        }
        return lines;
    }

private:
    static DG_DEVICE LineValues row_maxima(const Patch& patch) {
        LineValues lines;
#pragma unroll
        for (int i = 0; i < Patch::kRows; ++i) {
            uint32_t word = patch.words[i][0];
#pragma unroll
            for (int w = 1; w < Patch::kWords; ++w) word = Words::max_magnitude(word, patch.words[i][w]);
            if constexpr (Patch::kPerWord == 2) word = Words::max_magnitude(word, word >> 16);
            lines.values[i] = Words::element(word, 0);
        }
        return lines;
    }

    // In a block that is `width` columns wide, every column takes the maximum of them all.
    static DG_DEVICE LineValues column_maxima(const Patch& patch, int width) {
        LineValues lines = {};
#pragma unroll
        for (int w = 0; w < Patch::kWords; ++w) {
            uint32_t word = patch.words[0][w];
#pragma unroll
            for (int i = 1; i < Patch::kRows; ++i) word = Words::max_magnitude(word, patch.words[i][w]);
#pragma unroll
            for (int e = 0; e < Patch::kPerWord; ++e) lines.values[w * Patch::kPerWord + e] = Words::element(word, e);
        }
        if (width == 1) return lines;

        float amax = lines.values[0];
#pragma unroll
        for (int j = 1; j < Patch::kColumns; ++j) amax = max_magnitude(amax, lines.values[j]);
#pragma unroll 1
        for (int lanes = 1; lanes * Patch::kColumns < width; lanes *= 2) {
            amax = max_magnitude(amax, __shfl_xor_sync(kAllLanes, amax, lanes));
        }
#pragma unroll
        for (int j = 0; j < Patch::kColumns; ++j) lines.values[j] = amax;
        return lines;
    }

    // Replaces the first of each segment's `span` cells by the reciprocal of its scale.
    DG_DEVICE void reduce_segments(const Scales& scales, int span, int64_t first_line, int64_t line_count,
                                   int64_t first_position, int64_t line_length) {
        const int line = threadIdx.x % kTileSize;
        const bool owns_block = first_line + line < line_count && (line & ((1 << scales.width_log2) - 1)) == 0;
#pragma unroll 1
        for (int segment = threadIdx.x / kTileSize; segment < kTileSize >> scales.length_log2;
             segment += Patch::kThreads / kTileSize) {
            float amax = 0;
#pragma unroll 4
            for (int i = 0; i < span; ++i) amax = max_magnitude(amax, cells[segment * span + i][line]);
            const float scale = block_scale(amax, scales.power_of_two);
            cells[segment * span][line] = __frcp_rn(scale);

            const int64_t position = first_position + (segment << scales.length_log2);
            if (owns_block && position < line_length) scales.store(scale, first_line + line, position, line_length);
        }
    }
};

}  // namespace deep_gemm::quantize
