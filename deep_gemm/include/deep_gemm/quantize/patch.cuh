// A tile in registers: each thread holds a patch of 8 rows by 16 bytes.
#pragma once

#include <deep_gemm/quantize/tiles.cuh>

namespace deep_gemm::quantize {

// `Bits` is an unsigned integer as wide as an element. Neighbouring lanes hold neighbouring patches of the same rows.
template <class Bits>
struct Patch {
    static constexpr int kRows = 8;
    static constexpr int kWords = kVectorBytes / 4;
    static constexpr int kPerWord = 4 / sizeof(Bits);
    static constexpr int kColumns = kWords * kPerWord;
    static constexpr int kDown = kTileSize / kRows;
    static constexpr int kAcross = kTileSize / kColumns;
    static constexpr int kThreads = kDown * kAcross;

    uint32_t words[kRows][kWords];

    static DG_DEVICE int down() { return threadIdx.x / kAcross; }
    static DG_DEVICE int across() { return threadIdx.x % kAcross; }

    // Loads this thread's patch, with zeros for what lies outside the matrix. The path is chosen once for all rows, so
    // that their loads are in flight together.
    explicit DG_DEVICE Patch(const SourceTile& tile) : words{} {
        const int top = down() * kRows, left = across() * kColumns;
        const int rows = tile.rows - top, columns = tile.columns - left;
        if (rows <= 0 || columns <= 0) return;

        const uint8_t* corner = tile.address + top * tile.row_stride + left * tile.column_stride;
        __builtin_assume(__isGlobal(corner));
        const bool dense = tile.column_stride == sizeof(Bits);
        if (dense && columns >= kColumns && rows_are_aligned(corner, tile.row_stride)) {
            load_aligned(corner, tile.row_stride, rows);
        } else if (dense && columns >= kColumns + kPerWord - 1) {
            load_shifted(corner, tile.row_stride, rows);
        } else {
            load_elements(corner, tile.row_stride, tile.column_stride, rows, columns);
        }
    }

private:
    DG_DEVICE void load_aligned(const uint8_t* row, int64_t row_stride, int rows) {
#pragma unroll
        for (int i = 0; i < kRows; ++i, row += row_stride) {
            if (i < rows) {
                const uint4 vector = *reinterpret_cast<const uint4*>(row);
                words[i][0] = vector.x, words[i][1] = vector.y, words[i][2] = vector.z, words[i][3] = vector.w;
            }
        }
    }

    // Loads aligned words and shifts them into place. The last may hold elements of the next patch, which must exist.
    DG_DEVICE void load_shifted(const uint8_t* row, int64_t row_stride, int rows) {
        uint32_t overhang[kRows] = {};
        const uint32_t corner = reinterpret_cast<uint64_t>(row);
#pragma unroll
        for (int i = 0; i < kRows; ++i, row += row_stride) {
            const int offset = reinterpret_cast<uint64_t>(row) % 4;
            const uint32_t* aligned = reinterpret_cast<const uint32_t*>(row - offset);
#pragma unroll
            for (int w = 0; w < kWords; ++w) {
                if (i < rows) words[i][w] = aligned[w];
            }
            if (kPerWord > 1 && i < rows && offset != 0) overhang[i] = aligned[kWords];
        }
        if constexpr (kPerWord > 1) {
#pragma unroll
            for (int i = 0; i < kRows; ++i) {
                const uint32_t shift = (corner + i * uint32_t(row_stride)) % 4 * 8;
#pragma unroll
                for (int w = 0; w < kWords; ++w) {
                    words[i][w] = __funnelshift_r(words[i][w], w + 1 < kWords ? words[i][w + 1] : overhang[i], shift);
                }
            }
        }
    }

    DG_DEVICE void load_elements(const uint8_t* row, int64_t row_stride, int64_t column_stride, int rows, int columns) {
#pragma unroll
        for (int i = 0; i < kRows; ++i, row += row_stride) {
            if (i >= rows) break;
            const uint8_t* element = row;
#pragma unroll
            for (int j = 0; j < kColumns; ++j, element += column_stride) {
                const uint32_t bits = j < columns ? *reinterpret_cast<const Bits*>(element) : 0;
                words[i][j / kPerWord] |= bits << (j % kPerWord * 8 * sizeof(Bits));
            }
        }
    }
};

}  // namespace deep_gemm::quantize
