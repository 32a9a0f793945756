#pragma once

#ifndef FMT_HEADER_ONLY
#define FMT_HEADER_ONLY
#endif
#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace deep_gemm {

// Reaches Python as `deep_gemm.errors.InputError`.
struct InputError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

template <typename Error = std::runtime_error, typename... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(fmt::format_string<Args...> message, Args&&... args) {
    throw Error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace deep_gemm
