// Each point's neighbours, and their kernel points.

// For each byte, the places of its set bits and their number. With it, picking the lanes that
// passed a test takes no branch.
struct SetBits {
    int32_t places[256][8] = {};
    uint8_t counts[256] = {};

    constexpr SetBits() {
        for (int byte = 0; byte < 256; ++byte)
            for (int bit = 0; bit < 8; ++bit)
                if (byte >> bit & 1) places[byte][counts[byte]++] = bit;
    }
};
constexpr SetBits kSetBits;

inline void add_to_eight(const int32_t* __restrict from, int32_t term, int32_t* __restrict to) {
    for (int i = 0; i < 8; ++i) to[i] = from[i] + term;
}

// Appends `first` plus the place of each set bit of 16. It may write 8 entries past them.
inline int32_t* append_places(unsigned bits, int32_t first, int32_t* to) {
    for (int half = 0; half < 2; ++half, bits >>= 8, first += 8) {
        add_to_eight(kSetBits.places[bits & 255], first, to);
        to += kSetBits.counts[bits & 255];
    }
    return to;
}

// Points seen from above, in strips one radius wide, each cut into bins along its length. The
// neighbours of a point then lie in three runs. The bins are fixed in the world, and so is the
// order in which neighbours are found, unless the points are wider than a tile can be.
struct Strips {
    static constexpr int64_t kBinsInARadius = 2, kMostStrips = 4096;
    int64_t bins = 0;                    // in a strip
    std::vector<int32_t> starts;         // of each bin
    std::vector<int32_t> bin_of, order;  // each point's bin; the points by bin
    std::vector<float> x, y, z;          // in that order, from `low`, and padded by a vector
    double low[3], span = 0;

    Strips(const double* xyz, int64_t size, double radius)
        : bin_of(size), order(size), x(size + kVector), y(x), z(x) {
        double high[3];
        for (int axis = 0; axis < 3; ++axis) {
            double least = xyz[axis], most = least;
            for (int64_t i = 0; i < size; ++i) {
                least = std::min(least, xyz[3 * i + axis]);
                most = std::max(most, xyz[3 * i + axis]);
            }
            low[axis] = least, high[axis] = most, span = std::max(span, most - least);
        }
        // A little wider, so that rounding cannot put two neighbours too many bins apart.
        const double side = std::max(high[0] - low[0], high[1] - low[1]);
        const double across = 1 / std::max(1.0001 * radius, side / kMostStrips);
        const double along = kBinsInARadius * across;
        const int64_t first_strip = floor_to_int(low[0] * across) - 1;
        const int64_t first_bin = floor_to_int(low[1] * along) - kBinsInARadius;
        const int64_t strips = floor_to_int(high[0] * across) + 2 - first_strip;
        bins = floor_to_int(high[1] * along) + kBinsInARadius + 1 - first_bin;

        starts.resize(strips * bins + 2);
        for (int64_t i = 0; i < size; ++i) {
            const int64_t strip = floor_to_int(xyz[3 * i] * across) - first_strip;
            const int64_t bin = floor_to_int(xyz[3 * i + 1] * along) - first_bin;
            bin_of[i] = static_cast<int32_t>(strip * bins + bin);
            ++starts[bin_of[i] + 2];
        }
        for (size_t bin = 1; bin < starts.size(); ++bin) starts[bin] += starts[bin - 1];
        for (int32_t i = 0; i < size; ++i) {
            const int32_t slot = starts[bin_of[i] + 1]++;
            order[slot] = i;
            x[slot] = static_cast<float>(xyz[3 * i] - low[0]);
            y[slot] = static_cast<float>(xyz[3 * i + 1] - low[1]);
            z[slot] = static_cast<float>(xyz[3 * i + 2] - low[2]);
        }
    }
};

inline double squared_distance(const double* a, const double* b) {
    const double dx = a[0] - b[0], dy = a[1] - b[1], dz = a[2] - b[2];
    return dx * dx + dy * dy + dz * dz;
}

using Neighbor = std::pair<double, int32_t>;  // squared distance, index

// Keeps, in their order, those of a point's candidates that are truly within the radius, and among
// the nearest `limit`. Returns their number.
int64_t keep_nearest(const double* xyz, int64_t query, double radius, int64_t limit,
                     int32_t* candidates, int64_t count, std::vector<Neighbor>& ranked) {
    const auto neighbor = [&](int64_t i) {
        return Neighbor{squared_distance(xyz + 3 * candidates[i], xyz + 3 * query), candidates[i]};
    };
    Neighbor last{radius * radius, std::numeric_limits<int32_t>::max()};
    if (count > limit) {
        ranked.resize(count);
        for (int64_t i = 0; i < count; ++i) ranked[i] = neighbor(i);
        std::nth_element(ranked.begin(), ranked.begin() + limit - 1, ranked.end());
        last = std::min(last, ranked[limit - 1]);
    }
    int64_t kept = 0;
    for (int64_t i = 0; i < count; ++i) {
        const bool is_kept = neighbor(i) <= last;
        candidates[kept] = candidates[i];
        kept += is_kept;
    }
    return kept;
}

// The neighbours that radius.cpp finds, in another order. Single precision decides, except for a
// point with too many, or with one so near the radius that rounding could matter.
Links find_links(const double* xyz, int64_t size, double radius, int64_t limit) {
    Links links{std::vector<int32_t>(size + 1), {}};
    if (size == 0) return links;
    const Strips strips(xyz, size, radius);
    const double slack = 4e-7 * (strips.span + radius), inner = std::max(radius - slack, 0.0);
    const Vector surely = splat(static_cast<float>(inner * inner));
    const Vector maybe = splat(static_cast<float>((radius + slack) * (radius + slack)));
    std::vector<int32_t> found(size + 2 * kVector);
    std::vector<Neighbor> ranked;
    links.supports.reserve(size * std::min<int64_t>(limit, 32));

    for (int64_t query = 0; query < size; ++query) {
        const Vector x = splat(static_cast<float>(xyz[3 * query] - strips.low[0]));
        const Vector y = splat(static_cast<float>(xyz[3 * query + 1] - strips.low[1]));
        const Vector z = splat(static_cast<float>(xyz[3 * query + 2] - strips.low[2]));
        int32_t* end = found.data();
        unsigned doubtful = 0;
        for (int strip = -1; strip <= 1; ++strip) {
            const int32_t* middle = &strips.starts[strips.bin_of[query] + strip * strips.bins];
            const int32_t last = middle[Strips::kBinsInARadius + 1];
            int32_t first = middle[-Strips::kBinsInARadius];
            do {
                const Vector squared = squared_length(subtract(load(&strips.x[first]), x),
                                                      subtract(load(&strips.y[first]), y),
                                                      subtract(load(&strips.z[first]), z));
                const unsigned in_the_run = (1u << std::min(last - first, kVector)) - 1;
                const unsigned near = bits_greater(maybe, squared) & in_the_run;
                doubtful |= near & ~bits_greater(surely, squared);
                end = append_places(near, first, end);
            } while ((first += kVector) < last);
        }
        int64_t count = end - found.data();
        for (int64_t i = 0; i < count; ++i) found[i] = strips.order[found[i]];
        if (doubtful || count > limit)
            count = keep_nearest(xyz, query, radius, limit, found.data(), count, ranked);
        links.supports.insert(links.supports.end(), found.data(), found.data() + count);
        if (links.supports.size() > std::numeric_limits<int32_t>::max())
            throw std::length_error("the points have too many neighbours");
        links.starts[query + 1] = static_cast<int32_t>(links.supports.size());
    }
    return links;
}

// Finds the kernel points of 16 offsets. The nearest c to p has the largest c.p - |c|^2 / 2.
inline void assign_vector(const Kernel& kernel, const float* halves, const float* x, const float* y,
                          const float* z, float* winners) {
    const Vector px = load(x), py = load(y), pz = load(z);
    Vector best = splat(-std::numeric_limits<float>::infinity()), winner = splat(0);
    Vector number = splat(0);
    for (int64_t k = 0; k < kernel.size; ++k, number = add(number, splat(1))) {
        const float* c = kernel.points + 3 * k;
        Vector score = multiply_add(px, splat(c[0]), splat(halves[k]));
        score = multiply_add(pz, splat(c[2]), multiply_add(py, splat(c[1]), score));
        winner = where_greater(score, best, number, winner);
        best = larger(score, best);
    }
    store(winners, winner);
}

void assign(const Level& level, const Kernel& kernel, Rows rows, Assignment out) {
    constexpr int kAtOnce = 16 * kVector;
    float halves[256], x[kAtOnce] = {}, y[kAtOnce] = {}, z[kAtOnce] = {}, results[kAtOnce];
    int32_t waiting[kAtOnce];
    for (int64_t k = 0; k < kernel.size; ++k) {
        const float* c = kernel.points + 3 * k;
        halves[k] = -(c[0] * c[0] + c[1] * c[1] + c[2] * c[2]) / 2;
    }
    for (int64_t row = 0, link = 0, end = 0, query = 0; row < rows.size || link < end;) {
        int count = 0;
        while (count < kAtOnce && (link < end || row < rows.size)) {
            if (link == end) {
                query = rows.indices[row++];
                link = level.starts[query], end = level.starts[query + 1];
            }
            const double* from = level.xyz + 3 * query;
            for (const int64_t stop = std::min(end, link + kAtOnce - count); link < stop; ++link) {
                const double* to = level.xyz + 3 * int64_t{level.supports[link]};
                x[count] = static_cast<float>(to[0] - from[0]);
                y[count] = static_cast<float>(to[1] - from[1]);
                z[count] = static_cast<float>(to[2] - from[2]);
                waiting[count++] = static_cast<int32_t>(link);
            }
        }
        for (int i = 0; i < count; i += kVector)
            assign_vector(kernel, halves, x + i, y + i, z + i, results + i);
        for (int i = 0; i < count; ++i) {
            const int k = static_cast<int>(results[i]);
            out.nearest[waiting[i]] = static_cast<uint8_t>(k);
            const float* c = kernel.points + 3 * k;
            x[i] -= c[0], y[i] -= c[1], z[i] -= c[2];
        }
        for (int i = 0; i < count; i += kVector) {
            const Vector distance = root(squared_length(load(x + i), load(y + i), load(z + i)));
            const Vector strength = multiply_add(distance, splat(-1 / kernel.extent), splat(1));
            store(results + i, larger(strength, splat(0)));
        }
        for (int i = 0; i < count; ++i) out.strengths[waiting[i]] = results[i];
    }
}
