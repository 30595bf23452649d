// The code that every instruction set shares. Each includes it, after it has defined `Vector`.

inline Vector squared_length(Vector x, Vector y, Vector z) {
    return multiply_add(z, z, multiply_add(y, y, multiply(x, x)));
}

#include "chain.h"
#include "links.h"
#include "softmax.h"
