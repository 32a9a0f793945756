// A tile of bytes in shared memory. It gathers the threads' patches, as they are or transposed, so that global stores
// write whole 128-byte lines.
#pragma once

#include <deep_gemm/quantize/patch.cuh>

namespace deep_gemm::quantize {

template <class Patch>
struct alignas(kVectorBytes) ByteTile {
    static constexpr int kVectorsPerRow = kTileSize / kVectorBytes;

    uint8_t bytes[kTileSize * kTileSize];

    // Places row `i` of this thread's patch: one byte for each of its columns.
    DG_DEVICE void put_row(int i, const uint32_t (&words)[Patch::kColumns / 4]) {
        put(at(Patch::down() * Patch::kRows + i, Patch::across() * Patch::kColumns), words);
    }

    // Places column `j` of this thread's patch in a row of the transposed tile.
    DG_DEVICE void put_column(int j, const uint32_t (&words)[Patch::kRows / 4]) {
        put(at(Patch::across() * Patch::kColumns + j, Patch::down() * Patch::kRows), words);
    }

    // Writes the part of the tile that lies within `rows` by `columns` bytes. All threads call it.
    DG_DEVICE void store(Destination destination, int rows, int columns) {
        __syncthreads();  // Orders every thread's puts before the reads below.
        rows = min(rows, kTileSize), columns = min(columns, kTileSize);
        const bool aligned = rows_are_aligned(destination.address, destination.pitch);
        const int vector_columns = aligned ? columns / kVectorBytes * kVectorBytes : 0;
        store_vectors(destination, rows, vector_columns);
        if (vector_columns < columns) store_bytes(destination, rows, vector_columns, columns);
    }

private:
    // Neighbouring lanes put columns into rows that are `Patch::kColumns` apart. The swizzle spreads those over the
    // banks.
    DG_DEVICE uint8_t* at(uint32_t row, uint32_t column) {
        return bytes + row * kTileSize + (column ^ (row / Patch::kColumns % kVectorsPerRow * kVectorBytes));
    }

    template <int kWords>
    static DG_DEVICE void put(uint8_t* place, const uint32_t (&words)[kWords]) {
        if constexpr (kWords == 1) *reinterpret_cast<uint32_t*>(place) = words[0];
        if constexpr (kWords == 2) *reinterpret_cast<uint2*>(place) = {words[0], words[1]};
        if constexpr (kWords == 4) *reinterpret_cast<uint4*>(place) = {words[0], words[1], words[2], words[3]};
    }

    DG_DEVICE void store_vectors(Destination destination, int rows, int columns) {
        constexpr int kRowsPerPass = Patch::kThreads / kVectorsPerRow;
        const int top = threadIdx.x / kVectorsPerRow, column = threadIdx.x % kVectorsPerRow * kVectorBytes;
        if (column >= columns) return;
        uint8_t* target = destination.at(top, column).address;
#pragma unroll
        for (int pass = 0; pass < kTileSize / kRowsPerPass; ++pass, target += kRowsPerPass * destination.pitch) {
            const int row = top + pass * kRowsPerPass;
            const uint4 vector = *reinterpret_cast<const uint4*>(at(row, column));
            if (row < rows) *reinterpret_cast<uint4*>(target) = vector;
        }
    }

    DG_DEVICE void store_bytes(Destination destination, int rows, int begin, int end) {
#pragma unroll 1
        for (int column = begin + lane_index(); column < end; column += 32) {
#pragma unroll 4
            for (int row = threadIdx.x / 32; row < rows; row += Patch::kThreads / 32) {
                *destination.at(row, column).address = *at(row, column);
            }
        }
    }
};

}  // namespace deep_gemm::quantize
