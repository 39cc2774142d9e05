// Asks libllama about a GGUF, and answers with data.
//
//     probe REQUEST.json ANSWER.json [llama-perplexity's flags]
//
// runtime/probe.py writes the request. Arrays go to files of float32, one row a token.

#include "arg.h"
#include "chat.h"
#include "common.h"
#include "json.h"
#include "llama-ext.h"
#include "llama.h"
#include "paging.h"

#include <algorithm>
#include <cstdio>
#include <deque>
#include <fstream>
#include <set>
#include <sstream>
#include <utility>

using json = common_json;

static std::string errors;

// llama.cpp's own logger prints from a thread, and loses its last lines at exit.
static void log_now(ggml_log_level level, const char * text, void *) {
    fputs(text, stderr);
    if (level == GGML_LOG_LEVEL_ERROR) {
        errors += text;
    }
}

static std::vector<int> integers(const json & array) {
    std::vector<int> values;
    for (size_t i = 0; i < array.size(); i++) {
        values.push_back(array.at(i).get<int>());
    }
    return values;
}

// Paths are percent-encoded.
static std::string unescaped(std::string path) {
    for (size_t at = 0; (at = path.find('%', at)) != std::string::npos; at++) {
        path.replace(at, 3, 1, static_cast<char>(std::stoi(path.substr(at + 1, 2), nullptr, 16)));
    }
    return path;
}

// A write that fails is no answer about the model, so it ends the program with the system's message.
static void require_written(std::ostream & file) {
    if (!file.flush()) {
        perror("failed to write");
        std::_Exit(3);
    }
}

static void append(const std::string & path, const float * values, size_t count) {
    if (!values) {
        throw std::runtime_error("the model gives no such output");
    }
    std::ofstream file(path, std::ios::binary | std::ios::app);
    require_written(file.write(reinterpret_cast<const char *>(values), count * sizeof(float)));
}

// The layer whose output a node is, or -1. One that ends in a norm has no name, and is known by the bias that it adds.
static int layer_of(const ggml_tensor * node) {
    int  layer = 0, length = 0;
    auto named = [&](const ggml_tensor * tensor, const char * format) {
        length = 0;
        return tensor && sscanf(tensor->name, format, &layer, &length) == 1 && length && !tensor->name[length];
    };
    const bool found = named(node, "l_out-%d%n") || (node->op == GGML_OP_ADD && named(node->src[1], "blk.%d.layer_output_norm.bias%n"));
    return found && node->type == GGML_TYPE_F32 && ggml_is_contiguous(node) ? layer : -1;
}

// Sees each node of the graph, before it is computed and, if it asks to, after.
struct Watcher {
    std::vector<int>      positions;  // of the batch, if they are chosen
    bool                  rotated = false;
    std::string           layers;     // the start of the files' names, if they are wanted
    std::set<int>         seen_layers;
    bool                  listing = false;
    json                  operations = json::array();
    Pager *               pager = nullptr;
    std::function<void()> on_first_node;

    // The runtime refuses a gap between positions. So the batch keeps its own, by which the masks go, and only the
    // rotation gets the chosen ones. position_ids mean just that to transformers.
    void rotate(ggml_tensor * input) {
        const size_t count = positions.size(), sections = ggml_nelements(input) / count;
        if (sections * count == (size_t) ggml_nelements(input) && (sections == 1 || sections == 4)) {
            for (size_t i = 0; i < std::min<size_t>(sections, 3); i++) {  // M-RoPE leaves a text's fourth at 0
                ggml_backend_tensor_set(input, positions.data(), i * count * sizeof(int), count * sizeof(int));
            }
            rotated = true;
        }
    }

    void list(const ggml_tensor * node) {
        const ggml_tensor * first = node->src[0] ? node->src[0] : node;
        json entry = json{{"op", ggml_op_desc(node)}, {"type", ggml_type_name(first->type)}, {"name", std::string(node->name)},
                          {"source", std::string(first->name)}};
        if (node->op == GGML_OP_ROPE) {
            // In the words of the tables in llama.cpp's docs/ops.
            entry["mode"]   = node->op_params[2];
            entry["v"]      = first->view_offs ? 2 : ggml_is_contiguous(first) ? 0 : 1;
            entry["n_dims"] = node->op_params[1];
        }
        operations.push_back(entry);
    }

    static bool watch(ggml_tensor * node, bool ask, void * data) {
        Watcher & self  = *static_cast<Watcher *>(data);
        const int layer = self.layers.empty() ? -1 : layer_of(node);
        if (ask) {
            if (self.on_first_node) {
                std::exchange(self.on_first_node, nullptr)();
            }
            if (node->op == GGML_OP_ROPE && !self.positions.empty()) {
                self.rotate(node->src[1]);
            }
            if (self.listing) {
                self.list(node);
            }
            return (self.pager && self.pager->before(node)) || layer >= 0;
        }
        if (self.pager) {
            self.pager->after(node);
        }
        if (layer < 0) {
            return true;
        }
        std::vector<float> values(ggml_nelements(node));
        ggml_backend_tensor_get(node, values.data(), 0, ggml_nbytes(node));
        append(self.layers + std::to_string(layer), values.data(), values.size());
        self.seen_layers.insert(layer);
        return true;
    }
};

// -1 unless it has an encoder before its decoder. The key is read as text, since a vocabulary alone loads no settings.
static int decoder_start(const llama_model * model) {
    char text[32];
    return llama_model_meta_val_str(model, "t5.decoder_start_token_id", text, sizeof(text)) > 0 ? atoi(text) : -1;
}

static json describe(const llama_model * model) {
    const llama_vocab * vocab = llama_model_get_vocab(model);
    std::vector<int>    stops;
    for (int token = 0; token < llama_vocab_n_tokens(vocab); token++) {
        if (llama_vocab_is_eog(vocab, token)) {
            stops.push_back(token);
        }
    }
    return json{{"eos", llama_vocab_eos(vocab)}, {"stops", stops}, {"vocabulary", llama_vocab_n_tokens(vocab)},
                {"window", llama_model_n_swa(model)}, {"width", llama_model_n_embd_out(model)}, {"decoder_start", decoder_start(model)}};
}

// What llama-server puts before, between and after a query and a document.
static json pair_layout(const llama_vocab * vocab) {
    std::vector<int> before, after;
    if (llama_vocab_get_add_bos(vocab)) {
        before.push_back(llama_vocab_bos(vocab));
    }
    if (llama_vocab_get_add_eos(vocab)) {
        after.push_back(llama_vocab_eos(vocab) == LLAMA_TOKEN_NULL ? llama_vocab_sep(vocab) : llama_vocab_eos(vocab));
    }
    std::vector<int> between = after;
    if (llama_vocab_get_add_sep(vocab)) {
        between.push_back(llama_vocab_sep(vocab));
    }
    return json{{"before", before}, {"between", between}, {"after", after}};
}

static json tokenize(const llama_model * model, const json & asked) {
    return common_tokenize(llama_model_get_vocab(model), asked.at("text").get<std::string>(),
                           asked.at("wrapped").get<bool>(), asked.at("specials").get<bool>());
}

// As llama-server makes a prompt, but without the parser for the reply.
static json render(const llama_model * model, const json & asked) {
    try {
        common_chat_templates_inputs inputs;
        inputs.messages              = common_chat_msgs_parse_oaicompat(asked.at("messages"));
        inputs.tools                 = common_chat_tools_parse_oaicompat(asked.at("tools"));
        inputs.add_generation_prompt = asked.value("prompts", true);
        inputs.force_pure_content    = true;
        for (auto entry = asked.at("variables").begin(); entry != asked.at("variables").end(); ++entry) {
            inputs.chat_template_kwargs[entry.key()] = entry.value().dump();
        }
        const auto prompt = common_chat_templates_apply(common_chat_templates_init(model, "").get(), inputs).prompt.str();
        return json{{"text", prompt}, {"ids", common_tokenize(llama_model_get_vocab(model), prompt, true, true)}};
    } catch (const std::exception & error) {
        return json{{"error", error.what()}};
    }
}

// Tokens from `start` to `end` as one batch. Those from `first` on are outputs.
static int process(llama_context * context, llama_process_type type, const std::vector<int> & tokens, int start, int end, int first, bool embeddings) {
    std::unique_ptr<llama_batch_ext, decltype(&llama_batch_ext_free)> batch(llama_batch_ext_init(context), llama_batch_ext_free);
    for (llama_pos i = start; i < end; i++) {
        const llama_pos at[] = {i, i, i, 0};
        const int       row  = llama_batch_ext_add_token(batch.get(), 0, tokens[i]);
        if (row < 0 || !llama_batch_ext_set_pos(batch.get(), row, at)) {
            throw std::runtime_error("failed to add the token " + std::to_string(tokens[i]));
        }
        (embeddings ? llama_batch_ext_set_output_embd : llama_batch_ext_set_output_logits)(batch.get(), row, i >= first);
    }
    return llama_process(context, type, batch.get());
}

static json run(llama_model * model, llama_context * context, Watcher & watcher, Pager * pager, const json & asked) {
    const auto          tokens = integers(asked.at("tokens")), positions = integers(asked.at("positions"));
    const int           count = tokens.size(), step = llama_n_ubatch(context), first = asked.at("first").get<int>();
    const std::string   logits = unescaped(asked.value("logits", "")), embeddings = unescaped(asked.value("embeddings", ""));
    watcher         = Watcher{};
    watcher.pager   = pager;
    watcher.layers  = unescaped(asked.value("layers", ""));
    watcher.listing = asked.value("operations", false);
    llama_set_embeddings(context, !embeddings.empty());
    llama_set_abort_callback(context, [](void * listing) { return *static_cast<bool *>(listing); }, &watcher.listing);
    llama_memory_t memory = llama_get_memory(context);
    if (memory) {
        llama_memory_clear(memory, true);
    }
    if (llama_model_has_encoder(model) && llama_model_has_decoder(model)) {  // the encoder gets all but the first token
        const std::string layers = std::exchange(watcher.layers, unescaped(asked.value("encoder_layers", "")));
        const std::vector<int> source(tokens.begin() + 1, tokens.end());
        if (process(context, LLAMA_PROCESS_TYPE_ENCODE, source, 0, source.size(), 0, true) && !watcher.listing) {
            throw std::runtime_error("failed to compute the encoder's graph");
        }
        watcher.layers = layers;
    }
    if (asked.value("long_rope", false)) {  // a context that is really so large would take gigabytes for its KV cache
        watcher.on_first_node = [model, size = std::exchange(model->hparams.n_ctx_orig_yarn, 0)] { model->hparams.n_ctx_orig_yarn = size; };
    }
    const auto pooling = llama_pooling_type(context);
    for (int start = 0; start < count; start += step) {
        const int end = std::min(count, start + step);
        if (!positions.empty()) {
            watcher.positions.assign(positions.begin() + start, positions.begin() + end);
        }
        const auto type = memory ? LLAMA_PROCESS_TYPE_DECODE : LLAMA_PROCESS_TYPE_ENCODE;
        if (process(context, type, tokens, start, end, first, !embeddings.empty()) && !watcher.listing) {
            throw std::runtime_error("failed to compute the graph");
        }
        for (int i = std::max(start, first); i < end; i++) {
            if (!logits.empty()) {
                append(logits, llama_get_logits_ith(context, i - start), llama_vocab_n_tokens(llama_model_get_vocab(model)));
            }
            if (!embeddings.empty() && pooling == LLAMA_POOLING_TYPE_NONE) {
                append(embeddings, llama_get_embeddings_ith(context, i - start), llama_model_n_embd_out(model));
            }
        }
    }
    if (!embeddings.empty() && pooling != LLAMA_POOLING_TYPE_NONE) {
        const bool rank = pooling == LLAMA_POOLING_TYPE_RANK;
        append(embeddings, llama_get_embeddings_seq(context, 0), rank ? llama_model_n_cls_out(model) : llama_model_n_embd_out(model));
    }
    return json{{"rotated", watcher.rotated}, {"layers", watcher.seen_layers}, {"operations", watcher.operations}};
}

// The tensors that the graph for a token takes from outside, an adapter's among them. No weight is read.
static std::set<std::string> leaves(llama_context * context) {
    std::set<std::string> names;
    ggml_cgraph *         graph = llama_graph_reserve(context, 1, 1, 1);
    for (int i = 0; graph && i < ggml_graph_n_nodes(graph); i++) {
        for (const ggml_tensor * source : ggml_graph_node(graph, i)->src) {
            if (source && source->op == GGML_OP_NONE) {
                names.insert(source->name);
            }
        }
    }
    return names;
}

// A context with the user's adapters, and what watches its graphs.
struct Session {
    Watcher           watcher;
    llama_context_ptr context;

    Session(llama_model * model, common_params & params, const json & request, const json & asked) {
        llama_context_params shape = common_context_params_to_llama(params);
        shape.pooling_type         = static_cast<enum llama_pooling_type>(request.value("pooling", (int) LLAMA_POOLING_TYPE_NONE));
        shape.embeddings           = request.contains("pooling");
        shape.cb_eval              = Watcher::watch;
        shape.cb_eval_user_data    = &watcher;
        if (request.contains("paging") && asked.contains("tokens")) {  // one batch, so that one pass over the weights serves it
            shape.n_ctx = shape.n_batch = shape.n_ubatch = asked.at("tokens").size();
            shape.n_outputs_max = shape.embeddings ? 0 : shape.n_batch - asked.at("first").get<int>();
        }
        context.reset(llama_init_from_model(model, shape));
        if (!context) {
            throw std::runtime_error("failed to create a context");
        }
        common_set_adapter_lora(context.get(), params.lora_adapters);
    }
};

// The bytes that llama.cpp would allocate to run one conversation in a context of this size.
static json memory(llama_model * model, const common_params & params, int tokens) {
    llama_context_params shape = common_context_params_to_llama(params);
    shape.n_ctx                = tokens;
    shape.n_seq_max            = 1;
    shape.n_outputs_max        = 1;  // as in llama-server
    const llama_context_ptr context(llama_init_from_model(model, shape));
    if (!context) {
        throw std::runtime_error("failed to create a context");
    }
    int64_t weights = 0, cache = 0, compute = 0;
    for (const auto & [_, part] : llama_get_memory_breakdown(context.get())) {
        weights += part.model, cache += part.context, compute += part.compute;
    }
    return json{{"context", tokens}, {"weights", weights}, {"cache", cache}, {"compute", compute}};
}

static Pager * new_pager(llama_model * model, const json & asked, int threads) {
    std::map<std::string, Place> places;
    for (auto entry = asked.at("places").begin(); entry != asked.at("places").end(); ++entry) {
        places[entry.key()] = {unescaped(entry.value().at(size_t(0)).get<std::string>()), entry.value().at(size_t(1)).get<int64_t>()};
    }
    return new Pager(model, places, asked.at("in_f32").get<bool>(), asked.at("served").get<bool>(), asked.at("piece").get<int>(), threads);
}

template <typename Answer> static json each(const json & questions, Answer answer) {
    json answers = json::array();
    for (size_t i = 0; i < questions.size(); i++) {
        answers.push_back(answer(questions.at(i)));
    }
    return answers;
}

int main(int argc, char ** argv) {
    if (argc < 3) {
        fputs("usage: probe REQUEST.json ANSWER.json [llama-perplexity's flags]\n", stderr);
        return 2;
    }
    const std::string request_path = argv[1], answer_path = argv[2];
    common_params     params;
    argv[2] = argv[0];
    if (!common_params_parse(argc - 2, argv + 2, params, LLAMA_EXAMPLE_PERPLEXITY)) {
        return 2;
    }
    const json request = json::parse((std::stringstream() << std::ifstream(request_path).rdbuf()).str());
    json       answer  = json::object();
    const auto save    = [&] {
        std::ofstream file(answer_path);
        require_written(file << answer.dump_safe());
    };
    llama_log_set(log_now, nullptr);
    llama_backend_init();
    try {
        llama_model_params settings = common_model_params_to_llama(params);
        settings.vocab_only         = request.at("vocabulary_only").get<bool>();
        if (!request.value("weights", true) || request.contains("paging")) {
            settings.no_alloc  = true;
            settings.load_mode = LLAMA_LOAD_MODE_NONE;
        }
        if (request.contains("paging")) {
            settings.use_extra_bufts = false;
            settings.lazy_mode       = LLAMA_LAZY_MODE_OFF;
        }
        const llama_model_ptr model(llama_model_load_from_file(params.model.path.c_str(), settings));
        if (!model) {
            throw std::runtime_error("failed to load the model");
        }
        answer["model"] = describe(model.get());
        answer["pair"]  = pair_layout(llama_model_get_vocab(model.get()));
        answer["texts"] = each(request.at("texts"), [&](const json & asked) { return tokenize(model.get(), asked); });
        answer["chats"] = each(request.at("chats"), [&](const json & asked) { return render(model.get(), asked); });
        if (!settings.vocab_only) {
            Pager * pager = request.contains("paging") ? new_pager(model.get(), request.at("paging"), params.cpuparams.n_threads) : nullptr;
            std::vector<llama_adapter_lora_ptr> adapters;
            for (auto & lora : params.lora_adapters) {
                if (!(lora.ptr = adapters.emplace_back(llama_adapter_lora_init(model.get(), lora.path.c_str())).get())) {
                    throw std::runtime_error("failed to load the adapter");
                }
            }
            const json &        runs = request.at("runs");
            std::deque<Session> sessions;  // without paging, the runs share one
            for (size_t i = 0; !i || (pager && i < runs.size()); i++) {
                sessions.emplace_back(model.get(), params, request, runs.size() ? runs.at(i) : json::object());
            }
            answer["loaded"] = true;
            save();  // a graph that is wrong may abort the program
            if (request.value("leaves", false)) {
                answer["leaves"] = leaves(sessions[0].context.get());
            }
            if (request.contains("memory")) {
                answer["memory"] = each(request.at("memory"), [&](const json & tokens) { return memory(model.get(), params, tokens.get<int>()); });
            }
            std::vector<json>                  results(runs.size());
            std::vector<std::function<void()>> jobs;
            for (size_t i = 0; i < runs.size(); i++) {
                Session & session = sessions[pager ? i : 0];
                jobs.push_back([&, i, own = &session] { results[i] = run(model.get(), own->context.get(), own->watcher, pager, runs.at(i)); });
            }
            if (pager) {
                pager->run_together(jobs);
            } else {
                std::for_each(jobs.begin(), jobs.end(), [](const auto & job) { job(); });
            }
            answer["runs"] = json::array();
            for (const json & result : results) {
                answer["runs"].push_back(result);
            }
        }
    } catch (const std::exception & error) {
        answer["error"] = errors + error.what();
    }
    save();
    return answer.contains("error");
}
