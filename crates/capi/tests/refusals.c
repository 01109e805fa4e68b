/* Mistakes that a C program can make. Each gets its status and a message, and the objects go on working. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unstall.h>

#define EXPECT(expression, status, words)                                                              \
  if ((expression) != UNSTALL_STATUS_##status || !strstr(unstall_last_error(), words)) {               \
    fprintf(stderr, "line %d: not %s with \"%s\": %s\n", __LINE__, #status, words, unstall_last_error()); \
    return 1;                                                                                          \
  }
#define OK(expression) EXPECT(expression, OK, "")

int main(int argc, char** argv) {
  UnstallOptions* options;
  UnstallEngine *engine, *other;
  UnstallContext* context;
  UnstallCall* call;
  UnstallBuffer *first, *second, *floats;
  const UnstallPort* port;
  size_t shape[2] = {1, 9}, huge[2] = {4000000000u, 200}, elements, number;
  int64_t ids[2] = {1, 2}, mask[2] = {1, 1}, copied[2];
  void* outputs[2];
  int32_t gpu;
  bool graph;

  if (argc != 2) return 2;
  EXPECT(unstall_options_new(NULL), ARGUMENT, "`options` is null");
  OK(unstall_options_new(&options));
  EXPECT(unstall_options_set(options, "devise", "cpu"), ARGUMENT, "device, precision");
  EXPECT(unstall_options_set(options, "threads", "many"), ARGUMENT, "whole number");
  EXPECT(unstall_options_set(options, "cache", "\xff"), ARGUMENT, "UTF-8");
  EXPECT(unstall_options_set(options, "dim", "seq=9:1"), PROFILE, "seq");
  OK(unstall_options_set(options, "device", "cpu"));
  EXPECT(unstall_engine_load("absent.onnx", options, &engine), FILE, "absent.onnx");
  if (engine) return 3;
  OK(unstall_options_set(options, "profile-beside", "false"));
  OK(unstall_options_set(options, "keep-fp32", "scor*"));
  OK(unstall_engine_load(argv[1], options, &engine));
  OK(unstall_engine_input(engine, "ids", &port));
  if (!port->is_open || port->capacity != SIZE_MAX) return 5;
  OK(unstall_context_new(engine, &context));
  OK(unstall_call_new(engine, &call));
  for (number = 0; number < 2; ++number) OK(unstall_call_set_shape(call, number, huge, 2));
  EXPECT(unstall_context_reserve(context, call), OUT_OF_MEMORY, "input \"ids\" of shape [4000000000, 200]");
  for (number = 0; number < 2; ++number) OK(unstall_call_set_shape(call, number, shape, 2));
  OK(unstall_context_reserve(context, call));
  if (unstall_call_retry(call) || unstall_call_retry(NULL)) return 6;
  EXPECT(unstall_engine_write_profile(engine, "absent/profile.json"), FILE, "absent/profile.json");
  unstall_call_free(call), unstall_context_free(context), unstall_engine_free(engine);

  OK(unstall_options_set(options, "dim", "batch=1:1:2"));
  OK(unstall_options_set(options, "dim", "seq=1:2:8"));
  EXPECT(unstall_options_set(options, "profile", "profile.json"), ARGUMENT, "before any");
  OK(unstall_engine_load(argv[1], options, &engine));
  OK(unstall_options_set(options, "keep-fp32", "absent"));
  EXPECT(unstall_engine_load(argv[1], options, &other), PROFILE, "absent");
  OK(unstall_engine_device(engine, &gpu, NULL));
  EXPECT(unstall_engine_input(engine, "idz", &port), INPUT, "did you mean \"ids\"");
  EXPECT(unstall_engine_port(engine, 4, &port), ARGUMENT, "no port 4");
  OK(unstall_engine_input(engine, "mask", &port));
  if (gpu != -1 || port->number != 1 || port->element_type != UNSTALL_TYPE_I64 || port->max[1] != 8) return 4;

  EXPECT(unstall_buffer_new(engine, 0, "gpu", 2, &first), ARGUMENT, "device, pinned");
  OK(unstall_buffer_new(engine, 0, "device", 2, &first));
  OK(unstall_buffer_new(engine, 0, "pinned", 2, &second));
  OK(unstall_buffer_new(engine, 2, "mapped", 2, &floats));
  EXPECT(unstall_buffer_write(first, ids, SIZE_MAX), ARGUMENT, "holds 2 elements");
  EXPECT(unstall_buffer_read(first, NULL, 1), ARGUMENT, "`data` is null");
  EXPECT(unstall_buffer_copy(floats, first, 1), INPUT, "i64");
  OK(unstall_buffer_write(first, ids, 2));
  OK(unstall_buffer_copy(second, first, 1));
  OK(unstall_buffer_read(second, copied, 2));
  if (copied[0] != 1 || copied[1] != 0) return 5;

  OK(unstall_context_new(engine, &context));
  OK(unstall_context_uses_graph(context, &graph, NULL));
  OK(unstall_call_new(engine, &call));
  unstall_engine_free(engine);
  unstall_options_free(options);
  EXPECT(unstall_call_set_shape(call, 0, NULL, 2), ARGUMENT, "`shape` is null");
  for (number = 0; number < 2; ++number) OK(unstall_call_set_shape(call, number, shape, 2));
  EXPECT(unstall_call_capacity(call, 2, &elements), INPUT, "unstall_options_set(options, \"dim\", \"seq=1:2:9\")");
  shape[1] = 2;
  for (number = 0; number < 2; ++number) OK(unstall_call_set_shape(call, number, shape, 2));
  OK(unstall_call_bind(call, 0, ids, 2));
  EXPECT(unstall_call_bind_buffer(call, 1, floats), INPUT, "mask");
  OK(unstall_buffer_write(second, mask, 2));
  OK(unstall_call_bind_buffer(call, 1, second));
  unstall_buffer_free(first), unstall_buffer_free(second), unstall_buffer_free(floats);
  EXPECT(unstall_context_submit(context, call), INPUT, "scores");
  for (number = 0; number < 2; ++number) {
    OK(unstall_call_capacity(call, 2 + number, &elements));
    OK(unstall_call_bind(call, 2 + number, outputs[number] = malloc(4 * elements), elements));
  }

  ids[1] = 1000000;
  OK(unstall_context_submit(context, call));
  EXPECT(unstall_call_wait(call), FAILED, "1000000");
  ids[1] = 2;
  OK(unstall_context_submit(context, call));
  OK(unstall_call_wait(call));

  unstall_call_free(call);
  unstall_call_free(NULL);
  unstall_context_free(context);
  free(outputs[0]), free(outputs[1]);
  return graph;
}
