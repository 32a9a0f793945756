// The memory that a tensor covers, and whether two tensors can share any of it.
#pragma once

#include <algorithm>
#include <cstdint>

namespace deep_gemm {

// Both tests may see an overlap where only an irregular pattern keeps elements apart. They never miss one.
struct Footprint {
    static constexpr int kMaxRank = 8;

    int64_t address;
    int64_t item_bytes;
    int rank;
    int64_t sizes[kMaxRank];
    int64_t strides[kMaxRank];  // In elements.

    bool empty() const { return std::find(sizes, sizes + rank, 0) != sizes + rank; }

    bool operator==(const Footprint& other) const {
        return address == other.address && item_bytes == other.item_bytes && rank == other.rank &&
               std::equal(sizes, sizes + rank, other.sizes) && std::equal(strides, strides + rank, other.strides);
    }

    // Each step along an axis must clear everything that the finer axes reach.
    bool overlaps_itself() const {
        for (int axis = 0; axis < rank; ++axis) {
            int64_t reach = 1;
            for (int finer = 0; finer < rank; ++finer) {
                if (finer != axis && strides[finer] <= strides[axis]) {
                    reach += (sizes[finer] - 1) * strides[finer];
                }
            }
            if (sizes[axis] > 1 && strides[axis] < reach) {
                return !empty();
            }
        }
        return false;
    }

    bool overlaps(const Footprint& other) const {
        if (address + width(0) <= other.address || other.address + other.width(0) <= address) {
            return false;
        }
        return !empty() && !other.empty() && !interleaves(other) && !other.interleaves(*this);
    }

private:
    // The bytes from the first element to the end of the last, without steps that are multiples of a nonzero `period`.
    int64_t width(int64_t period) const {
        int64_t elements = 1;
        for (int axis = 0; axis < rank; ++axis) {
            if (period == 0 || strides[axis] * item_bytes % period != 0) {
                elements += (sizes[axis] - 1) * strides[axis];
            }
        }
        return elements * item_bytes;
    }

    // Whether the two keep to different parts of each step along one of our axes, as column slices of a buffer do.
    bool interleaves(const Footprint& other) const {
        return std::any_of(strides, strides + rank, [&](int64_t stride) {
            const int64_t period = std::max<int64_t>(stride * item_bytes, 1);
            const int64_t gap = ((other.address - address) % period + period) % period;
            return width(period) <= gap && gap + other.width(period) <= period;
        });
    }
};

}  // namespace deep_gemm
