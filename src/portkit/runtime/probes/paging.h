// Runs a model whose weights are not in memory. Each is read just before the graph needs it, and dropped after.
//
// A matrix product, a mixture of experts or an embedding lookup takes its weight a piece at a time, with ggml's own
// kernels. Several runs go in step, each in a thread with its own context, so that one reading serves them all.
//
// Weights come from the GGUF. If they are "served", the probe first prints "portkit wants NAME", and reads the answer from
// its standard input: pieces, each after its ggml type and its size in bytes as two int64. The type -1 means the file's own.

#pragma once

#include "ggml-backend.h"
#include "llama-model.h"

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <tuple>

#if defined(_WIN32) || defined(__linux__)
#include <fcntl.h>
#endif
#ifdef _WIN32
#include <io.h>
#endif

struct Place {
    std::string path;
    int64_t     offset;
    ggml_type   stored = GGML_TYPE_F32;
};

static void to_float(ggml_type type, const char * data, float * values, int64_t count) {
    if (type == GGML_TYPE_F32) {
        memcpy(values, data, count * sizeof(float));
    } else {
        ggml_get_type_traits(type)->to_float(data, values, count);
    }
}

// Reads one weight's rows in ascending order, in the type that the graph has for it.
class Rows {
    const ggml_tensor * weight;
    const Place &       place;
    std::ifstream       file;
    bool                served = false;
    ggml_type           type;
    int64_t             position = 0, left = 0;  // values that have been received, and that the current piece still has
    std::vector<char>   buffer;

    static void receive(void * data, size_t size) {
        if (fread(data, 1, size, stdin) != size) {
            std::_Exit(4);  // portkit has gone
        }
    }

    bool next_piece() {
        int64_t head[2];
        receive(head, sizeof(head));
        if (head[0] >= 0) {
            type = static_cast<ggml_type>(head[0]);
            left = head[1] / ggml_type_size(type) * ggml_blck_size(type);
        }
        return head[0] >= 0;
    }

    void receive_values(int64_t count, float * values) {
        for (int64_t step; count; count -= step, left -= step, position += step) {
            if (!left) {
                next_piece();
            }
            step = std::min({count, left, int64_t(1) << 16});
            buffer.resize(std::max(buffer.size(), ggml_row_size(type, step)));
            receive(buffer.data(), ggml_row_size(type, step));
            if (values) {
                to_float(type, buffer.data(), values, step);
                values += step;
            }
        }
    }

  public:
    Rows(const ggml_tensor * weight, const Place & place, bool asks) : weight(weight), place(place), type(place.stored) {
        if (asks) {
            fprintf(stderr, "\nportkit wants %s\n", weight->name);
            fflush(stderr);
            served = next_piece();
        }
        if (!served) {
            file.open(place.path, std::ios::binary);
        }
    }

    ~Rows() { receive_values(served ? ggml_nelements(weight) - position : 0, nullptr); }

    void read(int64_t first, int64_t count, void * out) {
        const int64_t width = weight->ne[0];
        if (served) {
            receive_values(first * width - position, nullptr);
            receive_values(count * width, static_cast<float *>(out));
            return;
        }
        const size_t size = ggml_row_size(type, width);
        buffer.resize(type == weight->type ? 0 : count * size);
        if (!file.seekg(place.offset + first * size).read(buffer.empty() ? static_cast<char *>(out) : buffer.data(), count * size)) {
            throw std::runtime_error(std::string("failed to read ") + weight->name);
        }
        if (!buffer.empty()) {
            to_float(type, buffer.data(), static_cast<float *>(out), count * width);
        }
    }
};

class Pager {
    using Values = std::shared_ptr<std::vector<char>>;

    // What one token needs of a weight: its product with one matrix of the stack, or one row.
    struct Column {
        const float * in;
        float *       out;
    };

    struct Run {
        bool          has_turn = false;
        ggml_tensor * weight   = nullptr;  // the one that it waits for
        ggml_tensor * node     = nullptr;  // set if the pager is to compute this node; if not, it wants `values`
        Values        values;
        int           progress = 0;
        ggml_op       taken    = GGML_OP_NONE;  // the operation of the node that ggml is to skip
        std::vector<Values> held;
        std::exception_ptr  error;
        std::thread         thread;
    };

    std::map<const ggml_tensor *, Place> places;
    const bool                           served;
    const size_t                         piece_bytes;
    ggml_backend_t                       cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr);
    std::vector<char>                    piece;
    std::mutex                           mutex;
    std::condition_variable              turn_changed;
    Run *                                current = nullptr;  // only one thread runs at a time

    void pass_turn(Run & run, bool to_run, bool wait = true) {
        std::unique_lock<std::mutex> lock(mutex);
        run.has_turn = to_run;
        turn_changed.notify_all();
        turn_changed.wait(lock, [&] { return !wait || run.has_turn != to_run; });
    }

    void wait_for(ggml_tensor * weight, ggml_tensor * node) {
        Run & run = *current;
        std::tie(run.weight, run.node) = std::tie(weight, node);
        pass_turn(run, false);
        run.weight = nullptr;
        run.progress++;
    }

    ggml_tensor * weight_of(ggml_tensor * source) const {
        ggml_tensor * root = source && source->view_src ? source->view_src : source;
        return places.count(root) ? root : nullptr;
    }

    bool goes_in_pieces(const ggml_tensor * node) const {
        const ggml_tensor *weight = node->src[0], *other = node->src[1];
        if (!places.count(weight) || !other || weight_of(node->src[1]) || node->type != GGML_TYPE_F32) {
            return false;
        }
        const bool floats = other->type == GGML_TYPE_F32 && other->nb[0] == sizeof(float);
        switch (node->op) {
            case GGML_OP_MUL_MAT:    return floats && ggml_is_matrix(weight) && !node->src[2] && !node->op_params[1];
            case GGML_OP_MUL_MAT_ID: return floats && !node->src[3];
            case GGML_OP_GET_ROWS:   return ggml_is_matrix(weight) && ggml_is_vector(other);
            default:                 return false;
        }
    }

    template <typename T> static T * at(const ggml_tensor * t, int64_t i0, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
        return reinterpret_cast<T *>(static_cast<char *>(t->data) + i0 * t->nb[0] + i1 * t->nb[1] + i2 * t->nb[2] + i3 * t->nb[3]);
    }

    // Adds a node's columns under their expert, or in a lookup under their row.
    static void list_columns(const ggml_tensor * node, std::map<int64_t, std::vector<Column>> & columns) {
        const ggml_tensor *in = node->src[1], *experts = node->src[2];
        for (int64_t i = 0; i < ggml_nrows(node); i++) {
            const int64_t i1 = i % node->ne[1], i2 = i / node->ne[1] % node->ne[2], i3 = i / node->ne[1] / node->ne[2];
            float *       out = at<float>(node, 0, i1, i2, i3);
            if (node->op == GGML_OP_GET_ROWS) {
                columns[*at<int32_t>(in, i, 0)].push_back({nullptr, out});
            } else {
                columns[experts ? *at<int32_t>(experts, i1, i2) : 0].push_back({at<float>(in, 0, i1 % in->ne[1], i2, i3), out});
            }
        }
    }

    void multiply(const ggml_tensor * node, Rows & rows, int64_t expert, const std::vector<Column> & columns) {
        const ggml_tensor * weight = node->src[0];
        const int64_t       width = weight->ne[0], height = weight->ne[1], count = columns.size();
        const int64_t       step = std::min<int64_t>(height, GGML_PAD(piece_bytes / weight->nb[1] + 1, 16));
        std::vector<float>  inputs(count * width), outputs(count * step);
        for (int64_t i = 0; i < count; i++) {
            std::copy_n(columns[i].in, width, &inputs[i * width]);
        }
        piece.resize(std::max(piece.size(), step * weight->nb[1] + GGML_MEM_ALIGN * 4));
        char * aligned = piece.data() + -reinterpret_cast<uintptr_t>(piece.data()) % (GGML_MEM_ALIGN * 4);
        for (int64_t first = 0; first < height; first += step) {
            const int64_t length = std::min(step, height - first);
            rows.read(expert * height + first, length, aligned);
            ggml_context * context = ggml_init({4 * ggml_tensor_overhead() + ggml_graph_overhead_custom(8, false), nullptr, true});
            ggml_tensor *  matrix  = ggml_new_tensor_2d(context, weight->type, width, length);
            ggml_tensor *  input   = ggml_new_tensor_2d(context, GGML_TYPE_F32, width, count);
            ggml_tensor *  product = ggml_mul_mat(context, matrix, input);
            ggml_cgraph *  graph   = ggml_new_graph_custom(context, 8, false);
            std::tie(matrix->data, input->data, product->data) = std::make_tuple(aligned, inputs.data(), outputs.data());
            memcpy(product->op_params, node->op_params, sizeof(node->op_params));
            ggml_build_forward_expand(graph, product);
            const ggml_status status = ggml_backend_graph_compute(cpu, graph);
            ggml_free(context);
            if (status != GGML_STATUS_SUCCESS) {
                throw std::runtime_error(std::string("failed to multiply by ") + weight->name);
            }
            for (int64_t i = 0; i < count; i++) {
                std::copy_n(&outputs[i * length], length, columns[i].out + first);
            }
        }
    }

    // Reads a weight once, for runs that all want the same of it.
    void serve(const std::vector<Run *> & runs) {
        const ggml_tensor *weight = runs[0]->weight, *node = runs[0]->node;
        Rows               rows(weight, places.at(weight), served);
        if (!node) {
            const Values values = std::make_shared<std::vector<char>>(ggml_nbytes(weight));
            rows.read(0, ggml_nrows(weight), values->data());
            for (Run * run : runs) {
                run->values = values;
            }
            return;
        }
        std::map<int64_t, std::vector<Column>> columns;
        for (const Run * run : runs) {
            list_columns(run->node, columns);
        }
        for (const auto & [index, each] : columns) {
            if (index < 0 || index >= weight->ne[node->op == GGML_OP_GET_ROWS ? 1 : 2]) {
                throw std::runtime_error(std::string("an index lies outside ") + weight->name);
            }
            if (node->op != GGML_OP_GET_ROWS) {
                multiply(node, rows, index, each);
                continue;
            }
            piece.resize(std::max(piece.size(), weight->nb[1]));
            rows.read(index, 1, piece.data());
            for (const Column & column : each) {
                to_float(weight->type, piece.data(), column.out, weight->ne[0]);
            }
        }
    }

    struct Loaded : llama_model {
        // The model was loaded with no_alloc, which its contexts would inherit.
        static void allow_contexts(llama_model * model) { (model->*(&Loaded::params)).no_alloc = false; }
    };

  public:
    // With `in_f32`, every float weight becomes F32, so that no activation is rounded to a weight's type.
    Pager(llama_model * model, const std::map<std::string, Place> & where, bool in_f32, bool served, size_t piece_bytes, int threads) :
        served(served), piece_bytes(piece_bytes) {
        alignas(64) static char nowhere[64];  // ggml would allocate a tensor that has no address
        for (const auto & [name, weight] : model->tensors_by_name) {
            (places[weight] = where.at(name)).stored = weight->type;
            weight->data = nowhere;
            if (in_f32 && ggml_get_type_traits(weight->type)->to_float) {
                weight->type = GGML_TYPE_F32;
                for (int axis = 0; axis < GGML_MAX_DIMS; axis++) {
                    weight->nb[axis] = axis ? weight->nb[axis - 1] * weight->ne[axis - 1] : sizeof(float);
                }
            }
        }
        Loaded::allow_contexts(model);
        ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu));
        reinterpret_cast<ggml_backend_set_n_threads_t>(ggml_backend_reg_get_proc_address(registry, "ggml_backend_set_n_threads"))(cpu, threads);
#ifdef _WIN32
        _setmode(_fileno(stdin), _O_BINARY);
#elif defined(__linux__)
        fcntl(0, F_SETPIPE_SZ, 1 << 20);
#endif
        if (const ggml_tensor * scale = model->per_layer_tok_embd_s) {  // loading would have read it
            Rows(scale, places.at(scale), served).read(0, 1, &model->per_layer_tok_embd_scale);
        }
    }

    // Called before a node's inputs are computed. It returns whether `after` has to be called for that node.
    bool before(ggml_tensor * node) {
        Run & run = *current;
        if (node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE || node->op == GGML_OP_PERMUTE || node->op == GGML_OP_TRANSPOSE) {
            return false;
        }
        if (!(node->flags & GGML_TENSOR_FLAG_COMPUTE)) {  // a branch of the graph that this batch doesn't take
            return false;
        }
        if (goes_in_pieces(node)) {
            std::swap(run.taken, node->op);
            return true;
        }
        std::vector<ggml_tensor *> sources;
        for (ggml_tensor * source : node->src) {
            if (ggml_tensor * weight = weight_of(source)) {
                wait_for(weight, nullptr);
                run.held.push_back(std::move(run.values));
                sources.push_back(source);
            }
        }
        for (size_t i = 0; i < sources.size(); i++) {  // only now, since other runs have had their turns
            sources[i]->data = run.held[i]->data() + sources[i]->view_offs;
        }
        return !sources.empty();
    }

    void after(ggml_tensor * node) {
        current->held.clear();
        if (current->taken != GGML_OP_NONE) {
            std::swap(current->taken, node->op);
            wait_for(node->src[0], node);
        }
    }

    // After an exception the other threads wait for good, so a pager is never deleted.
    void run_together(const std::vector<std::function<void()>> & jobs) {
        std::vector<Run *> runs, ready;
        for (const auto & job : jobs) {
            Run * run = runs.emplace_back(new Run);
            run->thread = std::thread([this, run, job] {
                {
                    std::unique_lock<std::mutex> lock(mutex);
                    turn_changed.wait(lock, [&] { return run->has_turn; });
                }
                try {
                    job();
                } catch (...) {
                    run->error = std::current_exception();
                }
                pass_turn(*run, false, false);
            });
        }
        for (ready = runs; !ready.empty();) {
            for (Run * run : ready) {
                pass_turn(*(current = run), true);
                if (run->error) {
                    std::rethrow_exception(run->error);
                }
            }
            const auto wish  = [](const Run * run) { return std::make_pair(run->weight, run->node ? run->node->op : GGML_OP_NONE); };
            const auto place = [](const Run * run) { return std::make_pair(!run->weight, run->progress); };
            const Run * last = *std::min_element(runs.begin(), runs.end(), [&](Run * a, Run * b) { return place(a) < place(b); });
            ready.clear();
            std::copy_if(runs.begin(), runs.end(), std::back_inserter(ready), [&](Run * run) { return run->weight && wish(run) == wish(last); });
            if (!ready.empty()) {
                serve(ready);
            }
        }
        for (Run * run : runs) {  // on Windows, a program may hang if it exits while a thread is ending
            run->thread.join();
        }
    }
};
