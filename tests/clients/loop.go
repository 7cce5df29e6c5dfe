// One tool loop over gRPC, with code that protoc has generated.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"laneway/v1"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	connection, err := grpc.Dial(os.Getenv("LANEWAY_ADDRESS"), grpc.WithInsecure())
	check(err)
	client := lanewayv1.NewInferenceServiceClient(connection)
	call := metadata.AppendToOutgoingContext(context.Background(), "x-api-key", os.Getenv("LANEWAY_API_KEY"))
	parts := []*lanewayv1.Part{
		{Kind: &lanewayv1.Part_Text{Text: "Say the word."}},
		{Kind: &lanewayv1.Part_Image{Image: &lanewayv1.Image{Source: &lanewayv1.Image_Url{Url: "data:,"}}}},
	}
	request := &lanewayv1.GenerateRequest{
		Model:     "m",
		Messages:  []*lanewayv1.Message{{Role: "user", Parts: parts}},
		Tools:     []*lanewayv1.Tool{{Name: "shell"}},
		AgentMode: true,
	}
	for {
		stream, err := client.Generate(call, request)
		check(err)
		turn := &lanewayv1.Message{Role: "assistant"}
		for response, err := stream.Recv(); err != io.EOF; response, err = stream.Recv() {
			check(err)
			turn.Content += response.GetDelta().GetText()
			turn.Reasoning += response.GetDelta().GetReasoning()
			turn.ToolCalls = append(turn.ToolCalls, response.GetDelta().GetToolCalls()...)
		}
		fmt.Println(turn.Content)
		if len(turn.ToolCalls) == 0 {
			return
		}
		result := &lanewayv1.Message{Role: "tool", ToolCallId: turn.ToolCalls[0].Id, Content: "word-42"}
		request.Messages = append(request.Messages, turn, result)
	}
}
