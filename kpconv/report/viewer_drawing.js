// Draws the points with WebGL 2: first to textures, then to the screen with depth shading.
"use strict";

const POINT_SHADERS = [`#version 300 es
  layout(location = 0) in vec3 position;
  layout(location = 1) in vec4 color;  // Its alpha is zero for a hidden point.
  uniform mat3 turn;
  uniform vec3 eye;
  uniform vec2 focus;
  uniform float size, farthest;
  flat out vec3 tint;
  flat out float depth;
  flat out int index;
  void main() {
    vec3 seen = (position - eye) * turn;
    tint = color.rgb;
    depth = seen.z;
    index = gl_VertexID + 1;
    float rank = 2.0 * log2(1.0 + 1e4 * max(depth, 0.0) / farthest) / 14.0 - 1.0;
    bool shown = color.a > 0.0 && depth > 1e-5 * farthest;
    gl_Position = shown ? vec4(seen.xy * focus / depth, rank, 1) : vec4(2, 2, 2, 1);
    gl_PointSize = clamp(size / depth, 1.5, 48.0);
  }`, `#version 300 es
  precision highp float;
  precision highp int;
  flat in vec3 tint;
  flat in float depth;
  flat in int index;
  layout(location = 0) out vec4 color;
  layout(location = 1) out ivec2 facts;
  void main() {
    if (length(gl_PointCoord - 0.5) > 0.56) discard;
    color = vec4(tint, 1);
    facts = ivec2(index, floatBitsToInt(log2(depth)));
  }`];

const SCREEN_SHADERS = [`#version 300 es
  void main() { gl_Position = vec4((gl_VertexID & 1) * 4 - 1, (gl_VertexID & 2) * 2 - 1, 0, 1); }`,
`#version 300 es
  precision highp float;
  precision highp int;
  uniform sampler2D colors;
  uniform highp isampler2D facts;
  uniform float strength;
  uniform int reach;
  out vec4 color;
  void main() {
    ivec2 pixel = ivec2(gl_FragCoord.xy), last = textureSize(facts, 0) - 1;
    ivec2 here = texelFetch(facts, pixel, 0).xy;
    // A pixel darkens where those beside it are nearer, which outlines every object.
    float steps = 0.0;
    for (int i = 0; i < 9; i++) {
      ivec2 beside = clamp(pixel + reach * ivec2(i % 3 - 1, i / 3 - 1), ivec2(0), last);
      ivec2 there = texelFetch(facts, beside, 0).xy;
      if (there.x != 0) steps += max(intBitsToFloat(here.y) - intBitsToFloat(there.y), 0.0);
    }
    vec3 shaded = texelFetch(colors, pixel, 0).rgb * (0.3 + 0.7 * exp(-strength * steps));
    color = vec4(here.x == 0 ? vec3(0.086, 0.098, 0.118) : shaded, 1);
  }`];

const FOCAL_LENGTH = 2.4;  // in half heights of the screen

class Drawing {
  constructor(gl, positions) {
    this.gl = gl;
    this.count = positions.length / 3;
    this.programs = [POINT_SHADERS, SCREEN_SHADERS].map((sources) => this.link(sources));
    gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
    gl.bufferData(gl.ARRAY_BUFFER, positions, gl.STATIC_DRAW);
    gl.vertexAttribPointer(0, 3, gl.FLOAT, false, 0, 0);
    gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
    gl.vertexAttribPointer(1, 4, gl.UNSIGNED_BYTE, true, 0, 0);
    this.frame = gl.createFramebuffer();
    this.textures = [];
  }

  link(sources) {
    const gl = this.gl, program = gl.createProgram();
    [gl.VERTEX_SHADER, gl.FRAGMENT_SHADER].forEach((kind, i) => {
      const shader = gl.createShader(kind);
      gl.shaderSource(shader, sources[i]);
      gl.compileShader(shader);
      if (!gl.getShaderParameter(shader, gl.COMPILE_STATUS)) throw Error(gl.getShaderInfoLog(shader));
      gl.attachShader(program, shader);
    });
    gl.linkProgram(program);
    return program;
  }

  setColors(rgba) {
    this.gl.bufferData(this.gl.ARRAY_BUFFER, rgba, this.gl.DYNAMIC_DRAW);
  }

  fitCanvas() {
    const gl = this.gl, canvas = gl.canvas;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight]
      .map((side) => Math.max(1, Math.round(side * devicePixelRatio)));
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.frame);
    if (this.textures.length && canvas.width === width && canvas.height === height) return;
    Object.assign(canvas, { width, height });
    this.textures.forEach((texture) => gl.deleteTexture(texture));
    const places = [gl.COLOR_ATTACHMENT0, gl.COLOR_ATTACHMENT1, gl.DEPTH_ATTACHMENT];
    this.textures = [gl.RGBA8, gl.RG32I, gl.DEPTH_COMPONENT24].map((format, i) => {
      const texture = gl.createTexture();
      gl.activeTexture(gl.TEXTURE0 + i);
      gl.bindTexture(gl.TEXTURE_2D, texture);
      gl.texStorage2D(gl.TEXTURE_2D, 1, format, width, height);
      gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.NEAREST);
      gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAG_FILTER, gl.NEAREST);
      gl.framebufferTexture2D(gl.FRAMEBUFFER, places[i], gl.TEXTURE_2D, texture, 0);
      return texture;
    });
    gl.drawBuffers(places.slice(0, 2));
    gl.viewport(0, 0, width, height);
  }

  use(program) {
    this.gl.useProgram(program);
    return (name) => this.gl.getUniformLocation(program, name);
  }

  // `size` is a point's diameter in the scene.
  draw({ axes, eye, farthest, size, shading }) {
    const gl = this.gl;
    this.fitCanvas();
    const { width, height } = gl.canvas;
    gl.clearBufferiv(gl.COLOR, 1, [0, 0, 0, 0]);
    gl.clearBufferfv(gl.DEPTH, 0, [1]);
    gl.enable(gl.DEPTH_TEST);
    let at = this.use(this.programs[0]);
    gl.uniformMatrix3fv(at("turn"), false, axes.flat());
    gl.uniform3fv(at("eye"), eye);
    gl.uniform2f(at("focus"), FOCAL_LENGTH * height / width, FOCAL_LENGTH);
    gl.uniform1f(at("size"), size * FOCAL_LENGTH * height / 2);
    gl.uniform1f(at("farthest"), farthest);
    [0, 1].forEach((attribute) => gl.enableVertexAttribArray(attribute));
    gl.drawArrays(gl.POINTS, 0, this.count);

    gl.bindFramebuffer(gl.FRAMEBUFFER, null);
    gl.disable(gl.DEPTH_TEST);
    [0, 1].forEach((attribute) => gl.disableVertexAttribArray(attribute));
    at = this.use(this.programs[1]);
    gl.uniform1i(at("facts"), 1);
    gl.uniform1f(at("strength"), shading ? 12 : 0);
    gl.uniform1i(at("reach"), Math.round(1.5 * devicePixelRatio));
    gl.drawArrays(gl.TRIANGLES, 0, 3);
  }

  // Each pixel within `reach` of a place on the page that has a point: its row, and how far off it is.
  drawnAround(x, y, reach) {
    const gl = this.gl, side = 2 * reach + 1, facts = new Int32Array(4 * side * side), drawn = [];
    const [left, bottom] = [x * devicePixelRatio, gl.canvas.height - y * devicePixelRatio];
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.frame);
    gl.readBuffer(gl.COLOR_ATTACHMENT1);
    gl.readPixels(left - reach, bottom - reach, side, side, gl.RGBA_INTEGER, gl.INT, facts);
    for (let i = 0; i < side * side; i++) {
      if (facts[4 * i] > 0) drawn.push([facts[4 * i] - 1, Math.hypot(i % side - reach, Math.floor(i / side) - reach)]);
    }
    return drawn;
  }

  // The point drawn nearest to a place on the page, within a few pixels; or -1.
  pick(x, y) {
    return this.drawnAround(x, y, 6).sort((a, b) => a[1] - b[1])[0]?.[0] ?? -1;
  }
}
