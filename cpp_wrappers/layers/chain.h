// Convolutions, linear layers and pooling.

constexpr int64_t kRowsAtOnce = 48;  // a multiple of every kRowsInRegisters

inline Vector activate(Vector a, float slope) { return larger(multiply(a, splat(slope)), a); }

// Where a layer's rows come from and go to. The last row is repeated to fill the registers.
struct Batch {
    const float* inputs[kRowsAtOnce];
    const float* shortcuts[kRowsAtOnce];
    float* outputs[kRowsAtOnce];
    int64_t size;
};

// kWide vectors of outputs, so that each input is read less often. The loops over `sums` are flat
// and short: unless the compiler unrolls them all, the sums leave the registers.
template <int kWide>
void linear_panel(const Layer& layer, const Batch& batch, int64_t column) {
    constexpr int kRows = kRowsInRegisters, kSums = kRows * kWide;
    const float* panels = layer.weights + column * layer.inputs;
    const auto column_of = [column](int sum) { return column + sum % kWide * kVector; };
    for (int64_t first = 0; first < batch.size; first += kRows) {
        Vector sums[kSums];
        const float* inputs[kRows];
        for (int r = 0; r < kRows; ++r) inputs[r] = batch.inputs[first + r];
        for (int s = 0; s < kSums; ++s) sums[s] = load(layer.bias + column_of(s));
        for (int64_t c = 0; c < layer.inputs; ++c) {
            Vector weights[kWide];
            for (int v = 0; v < kWide; ++v)
                weights[v] = load(panels + (v * layer.inputs + c) * kVector);
            for (int s = 0; s < kSums; ++s)
                sums[s] = multiply_add(splat(inputs[s / kWide][c]), weights[s % kWide], sums[s]);
        }
        if (layer.takes_shortcut)
            for (int s = 0; s < kSums; ++s)
                sums[s] = add(sums[s], load(batch.shortcuts[first + s / kWide] + column_of(s)));
        for (int s = 0; s < kSums; ++s)
            store(batch.outputs[first + s / kWide] + column_of(s), activate(sums[s], layer.slope));
    }
}

// The outputs from `column` on, in panels as wide as the registers hold, and then narrower ones.
template <int kWide = kVectorsInRegisters>
void linear(const Layer& layer, const Batch& batch, int64_t column = 0) {
    for (; column + kWide * kVector <= layer.outputs; column += kWide * kVector)
        linear_panel<kWide>(layer, batch, column);
    if constexpr (kWide > 1) linear<kWide - 1>(layer, batch, column);
}

// kWide vectors of channels at a time, so that the links are read less often.
template <int kWide>
inline void depthwise(const Chain& chain, int64_t query, int64_t column, float* out) {
    const Layer& layer = chain.layers[0];
    Vector sums[kWide];
    for (int v = 0; v < kWide; ++v) sums[v] = load(layer.bias + column + v * kVector);
    for (int32_t link = chain.level.starts[query]; link < chain.level.starts[query + 1]; ++link) {
        const float* x = chain.x + chain.level.supports[link] * chain.x_width + column;
        const float* weights =
            layer.weights + chain.assignment.nearest[link] * layer.outputs + column;
        const Vector strength = splat(chain.assignment.strengths[link]);
        for (int v = 0; v < kWide; ++v)
            sums[v] = multiply_add(multiply(load(weights + v * kVector), strength),
                                   load(x + v * kVector), sums[v]);
    }
    for (int v = 0; v < kWide; ++v)
        store(out + column + v * kVector, activate(sums[v], layer.slope));
}

inline void depthwise(const Chain& chain, int64_t query, float* out) {
    const int64_t width = chain.layers[0].outputs;
    for (int64_t column = 0; column < width; column += 4 * kVector) {
        switch ((width - column) / kVector) {
            case 1:
                depthwise<1>(chain, query, column, out);
                break;
            case 2:
                depthwise<2>(chain, query, column, out);
                break;
            case 3:
                depthwise<3>(chain, query, column, out);
                break;
            default:
                depthwise<4>(chain, query, column, out);
        }
    }
}

// The first half of a rigid KPConv with linear influence: each channel's sum at each kernel point,
// as [channels, K], and then the query's own row if the layer takes it. A linear layer does the
// rest. Up to a vector past the end is overwritten.
inline void sum_at_kernel_points(const Chain& chain, const float (&kernel)[3][kVector],
                                 int64_t query, std::vector<float>& strengths, float* out) {
    const Level& level = chain.level;
    const int32_t* supports = level.supports + level.starts[query];
    const size_t count = level.starts[query + 1] - level.starts[query];
    if (strengths.size() < count * kVector) strengths.resize(count * kVector);
    const double* from = level.xyz + 3 * query;
    const Vector rate = splat(-1 / chain.kernel.extent);
    for (size_t i = 0; i < count; ++i) {
        const double* to = level.xyz + 3 * int64_t{supports[i]};
        Vector gaps[3];
        for (int axis = 0; axis < 3; ++axis)
            gaps[axis] =
                subtract(splat(static_cast<float>(to[axis] - from[axis])), load(kernel[axis]));
        const Vector distances = root(squared_length(gaps[0], gaps[1], gaps[2]));
        store(&strengths[i * kVector], larger(multiply_add(distances, rate, splat(1)), splat(0)));
    }
    constexpr int kChannels = 5;  // at a time
    const int64_t channels = chain.channels;
    for (int64_t first = 0; first < channels; first += kChannels) {
        Vector sums[kChannels];
        int64_t columns[kChannels];
        for (int c = 0; c < kChannels; ++c)
            sums[c] = splat(0), columns[c] = std::min(first + c, channels - 1);
        for (size_t i = 0; i < count; ++i) {
            const Vector strength = load(&strengths[i * kVector]);
            const float* x = chain.x + supports[i] * chain.x_width;
            for (int c = 0; c < kChannels; ++c)
                sums[c] = multiply_add(splat(x[columns[c]]), strength, sums[c]);
        }
        for (int c = 0; c < kChannels; ++c) store(out + columns[c] * chain.kernel.size, sums[c]);
    }
    const int64_t summed = channels * chain.kernel.size;
    const float* own = chain.x + query * chain.x_width;
    for (int64_t c = 0; summed + c < chain.layers[0].inputs; c += kVector)
        store(out + summed + c, load(own + c));
}

void run_chain(const Chain& chain, Rows rows, float* out) {
    int64_t widest = 0, shortcut_width = 0;
    for (const Layer& layer : chain.layers) {
        widest = std::max(widest, layer.outputs);
        if (layer.takes_shortcut) shortcut_width = layer.outputs;
    }
    std::vector<float> scratch(2 * kRowsAtOnce * widest + kVector);
    const bool is_kpconv = chain.start == Chain::Start::kKPConv;
    const int64_t sums_width = is_kpconv ? chain.layers[0].inputs : 0;
    std::vector<float> strengths, sums(kRowsAtOnce * sums_width + kVector);
    float kernel[3][kVector] = {};
    for (int64_t k = 0; k < chain.kernel.size; ++k)
        for (int axis = 0; axis < 3; ++axis) kernel[axis][k] = chain.kernel.points[3 * k + axis];
    Batch batch;
    for (int64_t first = 0; first < rows.size; first += kRowsAtOnce) {
        const int32_t* queries = rows.indices + first;
        batch.size = std::min(kRowsAtOnce, rows.size - first);
        int64_t filled[kRowsAtOnce];
        for (int64_t r = 0; r < kRowsAtOnce; ++r) {
            const int64_t row = filled[r] = queries[std::min(r, batch.size - 1)];
            const int64_t source = chain.shortcut_rows ? chain.shortcut_rows[row] : row;
            batch.inputs[r] = chain.x + row * chain.x_width;
            batch.shortcuts[r] = chain.shortcut + source * shortcut_width;
        }
        for (int64_t r = 0; is_kpconv && r < kRowsAtOnce; ++r) {
            float* own = &sums[std::min(r, batch.size - 1) * sums_width];
            if (r < batch.size) sum_at_kernel_points(chain, kernel, queries[r], strengths, own);
            batch.inputs[r] = own;
        }
        for (size_t number = 0; number < chain.layers.size(); ++number) {
            const Layer& layer = chain.layers[number];
            float* spare = aligned(scratch.data()) + number % 2 * kRowsAtOnce * widest;
            for (int64_t r = 0; r < kRowsAtOnce; ++r)
                batch.outputs[r] = number + 1 == chain.layers.size()
                                       ? out + filled[r] * layer.outputs
                                       : spare + std::min(r, batch.size - 1) * layer.outputs;
            if (number == 0 && chain.start == Chain::Start::kDepthwise) {
                for (int64_t r = 0; r < batch.size; ++r)
                    depthwise(chain, queries[r], batch.outputs[r]);
            } else {
                linear(layer, batch);
            }
            std::copy_n(batch.outputs, kRowsAtOnce, batch.inputs);
        }
    }
}

void pool(const float* x, int64_t width, const int32_t* parents, Rows rows, float* out) {
    for (int64_t i = 0; i < rows.size; ++i) {
        const float* from = x + rows.indices[i] * width;
        float* to = out + parents[rows.indices[i]] * width;
        for (int64_t c = 0; c < width; c += kVector)
            store(to + c, larger(load(to + c), load(from + c)));
    }
}
