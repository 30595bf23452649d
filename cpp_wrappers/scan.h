// The two inner loops of the radius search, in the widest vectors that the processor has.
#pragma once

#include <cstdint>

namespace kpconv {

// Every array here must be usable this far past its end.
constexpr int kLanes = 8;

struct Candidates {
    const double *x, *y, *z;
    const int32_t* indices;
    int64_t count;
};

// Writes the squared distances and indices of the candidates in reach, and returns their number.
int64_t select_within(const Candidates& candidates, const double* query, double squared_radius,
                      double* distances, int32_t* indices);

// How many values lie below each one. Unlike a sort this has no branch to mispredict.
void rank_values(const double* values, int count, int64_t* ranks);

}  // namespace kpconv
