// From logits to the probabilities of classes.

// For x up to 0: the series of exp(x / 128), squared seven times. Unlike std::exp it takes vectors.
// It is kept less one at first, since squaring doubles a relative error.
inline Vector exponential(Vector x) {
    x = multiply(larger(splat(-80), x), splat(1.0f / 128));
    Vector sum = splat(1.0f / 5040);
    for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f})
        sum = multiply_add(sum, x, splat(term));
    sum = multiply(sum, x);
    for (int i = 0; i < 4; ++i) sum = multiply_add(sum, sum, add(sum, sum));
    sum = add(sum, splat(1));
    for (int i = 0; i < 3; ++i) sum = multiply(sum, sum);
    return sum;
}

// Sixteen rows at a time, each in a lane.
void softmax(const float* logits, int64_t size, int64_t stride, const std::vector<int>& groups,
             float* out) {
    const int64_t width = std::accumulate(groups.begin(), groups.end(), 0), classes = groups.size();
    std::vector<float> columns(width * kVector);
    for (int64_t first = 0; first < size; first += kVector) {
        const int64_t rows = std::min<int64_t>(kVector, size - first);
        for (int64_t r = 0; r < rows; ++r)
            for (int64_t c = 0; c < width; ++c)
                columns[c * kVector + r] = logits[(first + r) * stride + c];
        Vector most = load(&columns[0]), total = splat(0);
        for (int64_t c = 1; c < width; ++c) most = larger(most, load(&columns[c * kVector]));
        for (int64_t group = 0, c = 0; group < classes; ++group) {
            Vector sum = splat(0);
            for (const int64_t end = c + groups[group]; c < end; ++c)
                sum = add(sum, exponential(subtract(load(&columns[c * kVector]), most)));
            store(&columns[group * kVector], sum);
            total = add(total, sum);
        }
        float totals[kVector];
        store(totals, total);
        for (int64_t r = 0; r < rows; ++r) {
            const float scale = 1 / totals[r];
            for (int64_t c = 0; c < classes; ++c)
                out[(first + r) * classes + c] = columns[c * kVector + r] * scale;
        }
    }
}
