// The kinds of field that the launcher can fill. Generated source asserts one of these for each field of `Params`.
#pragma once

#include <cuda/std/type_traits>

namespace deep_gemm::fields {

// Signed, unsigned and enumerated types of one width are filled alike.
template <class T, int kBytes>
constexpr bool is_integer = (cuda::std::is_integral_v<T> || cuda::std::is_enum_v<T>) && sizeof(T) == kBytes;

template <class T>
constexpr bool is_int32 = is_integer<T, 4>;

template <class T>
constexpr bool is_int64 = is_integer<T, 8>;

template <class T>
constexpr bool is_float32 = cuda::std::is_same_v<const T, const float>;

template <class T>
constexpr bool is_pointer = cuda::std::is_pointer_v<T>;

// Under NVRTC, CuTe has a stand-in for `CUtensorMap`, so there is no one type to compare with.
template <class T>
constexpr bool is_tensor_map = cuda::std::is_class_v<T> && sizeof(T) == 128;

}  // namespace deep_gemm::fields
