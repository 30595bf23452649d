// Threads that start and end inside one call, so that a forked process inherits none.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace kpconv {

inline int64_t count_blocks(int64_t size, int64_t block_size) {
    return (size + block_size - 1) / block_size;
}

// Calls work(begin, end) on each block of [0, size), and rethrows the first exception.
template <class Work>
void for_each_block(int64_t size, int64_t block_size, int threads, const Work& work) {
    const int64_t blocks = count_blocks(size, block_size);
    std::atomic<int64_t> next{0};
    std::exception_ptr failure;
    std::mutex failure_lock;
    const auto drain = [&] {
        try {
            for (int64_t block = next++; block < blocks; block = next++)
                work(block * block_size, std::min(size, (block + 1) * block_size));
        } catch (...) {
            const std::lock_guard<std::mutex> guard(failure_lock);
            if (!failure) failure = std::current_exception();
        }
    };

    std::vector<std::thread> helpers;
    helpers.reserve(std::max(threads, 0));
    try {
        for (int64_t i = 1; i < std::min<int64_t>(threads, blocks); ++i) helpers.emplace_back(drain);
    } catch (const std::system_error&) {
        // The system has no more threads to give; those that started do the work.
    }
    drain();
    for (auto& helper : helpers) helper.join();
    if (failure) std::rethrow_exception(failure);
}

}  // namespace kpconv
