// The casts and the repacking kernels give each thread block one square tile of a matrix.
#pragma once

#include <deep_gemm/common.cuh>

namespace deep_gemm::quantize {

constexpr int kTileSize = 128;
constexpr int kVectorBytes = 16;
constexpr int kThreadsPerSm = 1024;  // Enough loads in flight to fill the memory bus, with 64 registers each.

// The distance from `start` to `end`, capped well past the end of a tile so that it fits 32 bits.
DG_DEVICE int remaining(int64_t start, int64_t end) {
    const int64_t distance = end - start;
    return distance > 2 * kTileSize ? 2 * kTileSize : int(distance);
}

// Whether every row of a matrix starts at a multiple of the vector size.
DG_DEVICE bool rows_are_aligned(const void* address, int64_t row_stride) {
    return (reinterpret_cast<uint64_t>(address) | uint64_t(row_stride)) % kVectorBytes == 0;
}

// The corner of a tile, and how many rows and columns its matrix has from there on. Strides are in bytes.
struct SourceTile {
    const uint8_t* address;
    int64_t row_stride, column_stride;
    int rows, columns;

    DG_DEVICE SourceTile transposed() const { return {address, column_stride, row_stride, columns, rows}; }
};

// A matrix to read, with any strides (in bytes).
struct Source {
    const uint8_t* address;
    int64_t row_stride, column_stride;
    int64_t rows, columns;

    DG_DEVICE SourceTile tile(int64_t row, int64_t column) const {
        return {address + row * row_stride + column * column_stride, row_stride, column_stride, remaining(row, rows),
                remaining(column, columns)};
    }
};

// A row-major matrix of bytes to write.
struct Destination {
    uint8_t* address;
    int64_t pitch;

    DG_DEVICE Destination at(int64_t row, int64_t column) const { return {address + row * pitch + column, pitch}; }
};

struct TileIndex {
    uint32_t down, across;
};

DG_DEVICE TileIndex locate_tile(uint32_t index, TileIndex counts) {
    return {index / counts.across, index % counts.across};
}

}  // namespace deep_gemm::quantize
