"""Recurrent layers."""

from ocannlc.passes.frontend.compositions.recurrent import gru_step, lstm_step, recurrent, rnn_step
from ocannlc.passes.frontend.onnx.registry import operator

# Each has its step, its numbers of gates and of states, and its usual activations.
operator("RNN", rnn_step, 1, 1, ["tanh"])(recurrent)
operator("GRU", gru_step, 3, 1, ["sigmoid", "tanh"])(recurrent)
operator("LSTM", lstm_step, 4, 2, ["sigmoid", "tanh", "tanh"])(recurrent)
